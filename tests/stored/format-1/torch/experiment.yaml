name: coin
algorithm: APPO
framework: torch
env:
  source: source/coin.py:Coin
  args: {}
  normalize: true
policies:
  a:
    agents: a_*
  b:
    agents: b_*
    model:
      use_lstm: true
      lstm_cell_size: 2
      lstm_use_prev_action: true
model:
  fcnet_hiddens:
  - 2
  fcnet_activation: tanh
  conv_filters: null
  conv_activation: relu
  vf_share_layers: false
  free_log_std: false
  use_lstm: false
  lstm_cell_size: 256
  max_seq_len: 20
  lstm_use_prev_action: false
  lstm_use_prev_reward: false
  custom: null
  custom_model_config: {}
training:
  lr: 0.05
  gamma: 0.0
  train_batch_size: 100
  num_epochs: 20
  minibatch_size: null
  shuffle_batch_per_epoch: true
  clip_param: 0.4
  vf_loss_coeff: 0.5
  entropy_coeff: 0.01
  grad_clip: 40.0
  use_kl_loss: false
  vtrace_clip_rho_threshold: 1.0
  vtrace_clip_pg_rho_threshold: 1.0
  target_network_update_freq: 2
  tau: 1.0
sampler: auto
resources:
  env_runners: 1
seeds:
- 0
stop:
  iterations: 6
checkpoint:
  every: 3
  keep: 3
rllib:
  reporting:
    metrics_num_episodes_for_smoothing: 5
