# Three agents cover three landmarks: mpe2's PettingZoo environment, as it ships.
name: simple-spread
algorithm: PPO
env:
  source: mpe2.simple_spread_v4
  args: {N: 3, max_cycles: 25}
  normalize: true
policies: shared
model:
  fcnet_hiddens: [128, 128]
training:
  lr: 7e-4
  gamma: 0.95
  lambda: 0.9
  train_batch_size: 4000
  minibatch_size: 1000
  num_epochs: 5
  clip_param: 0.2
  vf_clip_param: 1000
  entropy_coeff: 0.01
stop: {env_steps: 400_000}
