# The defaults of Ray 2.61's RLlib, to reproduce an experiment that was written for it.
env:
  normalize: false
model:
  fcnet_hiddens: [256, 256]
  fcnet_activation: tanh
  init: normc
  free_log_std: false
  encoder: flat
  lstm_cell_size: 256
  max_seq_len: 20
training:
  lr: 5e-5
  anneal_lr: false
  gamma: 0.99
  lambda: 1.0
  train_batch_size: 4000
  num_minibatches: null
  num_epochs: 30
  recompute_advantages: false
  target_kl: null
  clip_param: 0.3
  vf_clip_param: 10
  normalize_values: false
  vf_loss_coeff: 1.0
  entropy_coeff: 0.0
  grad_clip: null
  use_kl_loss: true
appo:  # In place of the values under `training`.
  lr: 5e-4
  train_batch_size: 500
  minibatch_size: null
  num_epochs: 1
  clip_param: 0.4
  vf_loss_coeff: 0.5
  entropy_coeff: 0.01
  grad_clip: 40
  use_kl_loss: false
  kl_coeff: 1.0
evaluation:
  explore: false
stop:
  iterations: 10
