# A game between two sides. docs/self-play.md says why each value is as it is.
extends: standard.yaml
model:
  fcnet_hiddens: [256, 256]
  fcnet_activation: relu
training:
  lr: 1e-3
  gamma: 0.99
  lambda: 0.9
  train_batch_size: 4096
  num_epochs: 3
  entropy_coeff: 0.15
self_play:
  snapshot_every: 10
stop:
  iterations: 200
