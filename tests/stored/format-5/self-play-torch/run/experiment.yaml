format: 5
name: self-play
preset: selfplay
algorithm: APPO
framework: torch
env:
  source: source/games.py:Higher
  args:
    rounds: 2
  randomize: {}
  wrappers: []
  frame_stack: 1
  batched: auto
  autoreset: auto
  normalize: true
  agent_id: false
  time_limit: bootstrap
  global_state: auto
  action_mask: auto
  action_scale: auto
  team_reward: null
policies: shared
model:
  fcnet_hiddens:
  - 2
  fcnet_activation: relu
  init: orthogonal
  free_log_std: true
  rnn: lstm
  lstm_cell_size: 2
  max_seq_len: 10
  encoder: auto
  layer_norm: false
  conv_filters: null
  conv_activation: relu
  vf_share_layers: false
  lstm_use_prev_action: false
  lstm_use_prev_reward: false
  attention_size: 32
  neighbour_action: auto
  critic: own
  custom: null
  custom_model_config: {}
  custom_inputs: encoded
training:
  lr: 0.03
  anneal_lr: true
  gamma: 0.99
  train_batch_size: 24
  num_minibatches: 8
  num_epochs: 3
  clip_param: 0.2
  normalize_values: true
  vf_loss_coeff: 0.5
  entropy_coeff: 0.15
  grad_clip: 10.0
  use_kl_loss: false
  shuffle_batch_per_epoch: true
  normalize_rewards: false
  precision: float32
  vtrace_clip_rho_threshold: 1.0
  vtrace_clip_pg_rho_threshold: 1.0
  target_network_update_freq: 2
  tau: 1.0
self_play:
  snapshot_every: 1
  pool: 2
  latest: 0.5
  opponents:
  - source/games.py:one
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
  every_time: 300
  keep: 1
evaluation:
  final_episodes: 0
  explore: auto
  every: null
  args: {}
