# A game between two sides. docs/self-play.md says why each value is as it is.
extends: standard.yaml
model:
  fcnet_hiddens: [256, 256]
  fcnet_activation: relu
training:
  lr: 2e-3
  train_batch_size: 8192
  entropy_coeff: 0.1
  anchor_coeff: 0.5
  anchor_iterations: 10
self_play:
  snapshot_every: 10
  latest: 0.9
stop:
  iterations: 200
