# What `harness train` runs when it is given no file.
name: quickstart
algorithm: PPO
env:
  source: airnet
  args: {aircraft: 16, stations: 2}
policies:
  stations: {agents: "bs_*"}
  aircraft: {agents: "ac_*"}
model:
  fcnet_hiddens: [64, 64]
training:
  lr: 2e-3
  gamma: 0.5
  train_batch_size: 1600
  minibatch_size: 2048
  num_epochs: 3
  use_kl_loss: false
stop: {iterations: 30}
