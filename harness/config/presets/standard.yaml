# The default: independent PPO or APPO, for any environment. docs/learning.md explains each value.
# A stored search of the algorithm, or of a whole block, reads this file: change it with a migration.
env:
  normalize: true
model:
  fcnet_hiddens: [64, 64]
  fcnet_activation: tanh
  init: orthogonal
  free_log_std: true
  encoder: auto
  lstm_cell_size: 64
  max_seq_len: 10
training:
  lr: 2e-3
  anneal_lr: true
  gamma: auto
  lambda: auto
  train_batch_size: 2048
  num_minibatches: 8
  num_epochs: 4
  recompute_advantages: true
  target_kl: 0.05
  clip_param: 0.2
  vf_clip_param: null
  normalize_values: true
  vf_loss_coeff: 0.5
  entropy_coeff: 0.01
  grad_clip: 10.0
  use_kl_loss: false
appo:  # These two are read only with `num_minibatches: null` and with `use_kl_loss`.
  minibatch_size: null
  kl_coeff: 1.0
evaluation:
  explore: auto
stop:
  iterations: 100
