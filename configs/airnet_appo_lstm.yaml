# airnet at full size, with memory. The runners sample while the learner learns.
name: airnet-appo-lstm
preset: standard
algorithm: APPO
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
model:
  rnn: lstm
  lstm_use_prev_action: true
  lstm_use_prev_reward: true
stop: {iterations: 300}
checkpoint: {every: 25}
