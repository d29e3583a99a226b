name: layers
algorithm: APPO
framework: torch
env:
  source: source/layers.py:Layers
  args: {}
  normalize: false
  action_mask: auto
policies:
  all:
    agents: all
    model:
      fcnet_hiddens:
      - 3
      - 2
      conv_filters:
      - - 2
        - 3
        - 2
      - - 2
        - 3
        - 2
      use_lstm: true
      lstm_cell_size: 2
      max_seq_len: 4
      lstm_use_prev_action: true
      lstm_use_prev_reward: true
      encoder: attention
      attention_size: 2
      critic: central
  shared:
    agents: shared
    model:
      fcnet_hiddens:
      - 2
      fcnet_activation: elu
      conv_activation: swish
      vf_share_layers: true
      free_log_std: true
      encoder: attention
      attention_size: 2
  dense:
    agents: dense
    model:
      fcnet_hiddens:
      - 3
      - 2
      free_log_std: true
      critic: central
  custom:
    agents: custom
    model:
      custom: source/custom_torch.py:Custom
model:
  fcnet_hiddens:
  - 256
  - 256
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
  encoder: flat
  attention_size: 32
  neighbour_action: auto
  critic: own
  custom: null
  custom_model_config: {}
training:
  lr: 0.03
  train_batch_size: 24
  minibatch_size: 24
  num_epochs: 2
  gamma: 0.99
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
  gpu: none
  env_runners: 0
  envs_per_runner: 1
seeds:
- 0
stop:
  iterations: 3
checkpoint:
  every: 3
  keep: 1
