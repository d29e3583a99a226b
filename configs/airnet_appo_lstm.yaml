# airnet at full size, with memory. The runners sample while the learner learns.
name: airnet-appo-lstm
algorithm: APPO
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
model:
  fcnet_hiddens: [256]
  vf_share_layers: true
  use_lstm: true
  lstm_cell_size: 128
  max_seq_len: 10
  lstm_use_prev_action: true
  lstm_use_prev_reward: true
training:
  lr: 5e-4
  gamma: 0.8
  train_batch_size: 400
  minibatch_size: 8192
  entropy_coeff: 0.003
stop: {iterations: 1000}
checkpoint: {every: 25}
