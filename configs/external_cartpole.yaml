# Learns from CartPoles that are programs of their own: scripts/cartpole_client.py.
name: external-cartpole
env:
  source: external
  observation_space: {box: {shape: [4]}}
  action_space: {discrete: 2}
model:
  fcnet_hiddens: [32, 32]
training:
  lr: 3e-3
  lambda: 0.95
  train_batch_size: 1000
  num_epochs: 6
  vf_clip_param: 10_000
stop: {return: 150, iterations: 100}
