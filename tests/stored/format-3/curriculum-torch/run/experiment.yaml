name: curriculum
preset: mappo
algorithm: PPO
framework: torch
env:
  source: source/unlike_layers.py:UnlikeLayers
  args: {}
  randomize: {}
  wrappers: []
  frame_stack: 2
  batched: auto
  normalize: true
  scale_bounds: auto
  agent_id: true
  team_reward: sum
  time_limit: bootstrap
  global_state: auto
  action_mask: rules.legal
policies:
  fields:
    agents:
    - all
    - shared
    model:
      conv_filters:
      - - 1
        - 4
        - 4
      rnn: gru
      lstm_cell_size: 2
      attention_size: 2
  vectors:
    agents:
    - dense
    - custom
    training:
      normalize_rewards: true
model:
  fcnet_hiddens:
  - 2
  fcnet_activation: tanh
  layer_norm: true
  init: orthogonal
  free_log_std: true
  lstm_cell_size: 64
  max_seq_len: 10
  encoder: auto
  critic: central
  conv_filters: null
  conv_activation: relu
  vf_share_layers: false
  rnn: null
  use_lstm: false
  lstm_use_prev_action: false
  lstm_use_prev_reward: false
  attention_size: 32
  neighbour_action: auto
  custom: null
  custom_model_config: {}
  custom_inputs: encoded
training:
  lr: 0.03
  anneal_lr: true
  gamma: 0.95
  lambda_: 0.9
  train_batch_size: 24
  num_minibatches: 8
  num_epochs: 4
  target_kl: 0.05
  clip_param: 0.2
  vf_clip_param: null
  normalize_values: true
  vf_loss_coeff: 0.5
  entropy_coeff: 0.01
  grad_clip: 10.0
  use_kl_loss: false
  shuffle_batch_per_epoch: true
  normalize_rewards: false
  precision: float32
curriculum:
  stages:
  - until: 1.0
  - until: 3.0
  - {}
  metric: iterations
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
evaluation:
  explore: true
