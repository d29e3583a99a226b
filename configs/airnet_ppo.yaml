# airnet at full size: 500 agents, and half a million rows an iteration. Meant for a GPU.
name: airnet-ppo
algorithm: PPO
env:
  source: airnet
  args: {aircraft: 460, stations: 40, max_steps: 100}
policies:
  stations: {agents: "bs_*", model: {fcnet_hiddens: [128, 128]}}
  aircraft: {agents: "ac_*"}
model:
  fcnet_hiddens: [256, 256]
training:
  lr: 5e-4
  gamma: 0.8
  lambda: 0.9
  train_batch_size: 1000
  minibatch_size: 8192
  num_epochs: 3
  clip_param: 0.2
  entropy_coeff: 0.003
  use_kl_loss: false
stop: {iterations: 300}
evaluation: {every: 25, episodes: 4}
