# airnet at full size, with memory. The runners sample while the learner learns.
name: airnet-appo-lstm
preset: standard
algorithm: APPO
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*", training: {num_minibatches: 24}}  # Of about 2,000 rows each.
model:
  rnn: lstm
  lstm_use_prev_action: true
  lstm_use_prev_reward: true
training: {gamma: 0.6}  # A link pays at once, and a longer horizon has more of the others' noise.
stop: {iterations: 300}
checkpoint: {every: 25}
