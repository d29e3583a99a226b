format: 4
name: scales
preset: standard
algorithm: PPO
framework: torch
env:
  source: source/scales.py:Scales
  args: {}
  randomize: {}
  wrappers: []
  frame_stack: 1
  batched: auto
  normalize: true
  agent_id: false
  time_limit: bootstrap
  global_state: auto
  action_mask: auto
  team_reward: null
policies: shared
model:
  fcnet_hiddens:
  - 4
  fcnet_activation: tanh
  init: orthogonal
  free_log_std: true
  rnn: gru
  lstm_cell_size: 2
  max_seq_len: 10
  lstm_use_prev_reward: true
  encoder: auto
  layer_norm: false
  conv_filters: null
  conv_activation: relu
  vf_share_layers: false
  lstm_use_prev_action: false
  attention_size: 32
  neighbour_action: auto
  critic: own
  custom: null
  custom_model_config: {}
  custom_inputs: encoded
training:
  lr: 0.1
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
  every: 10
  keep: 3
evaluation:
  final_episodes: 0
  explore: auto
  every: null
  args: {}
report:
  play: false
