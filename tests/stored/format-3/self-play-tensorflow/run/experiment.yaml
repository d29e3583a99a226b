name: self-play
preset: selfplay
algorithm: PPO
framework: tensorflow
env:
  source: source/games.py:Higher
  args:
    rounds: 2
  randomize: {}
  wrappers: []
  frame_stack: 1
  batched: auto
  normalize: true
  scale_bounds: auto
  agent_id: false
  time_limit: bootstrap
  global_state: auto
  action_mask: auto
  team_reward: null
policies: shared
model:
  fcnet_hiddens:
  - 2
  fcnet_activation: relu
  init: orthogonal
  free_log_std: true
  encoder: auto
  layer_norm: false
  conv_filters: null
  conv_activation: relu
  vf_share_layers: false
  rnn: null
  use_lstm: false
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
  lambda_: 0.9
  train_batch_size: 24
  num_minibatches: 8
  num_epochs: 3
  target_kl: 0.05
  clip_param: 0.2
  vf_clip_param: null
  normalize_values: true
  vf_loss_coeff: 0.5
  entropy_coeff: 0.15
  grad_clip: 10.0
  use_kl_loss: false
  shuffle_batch_per_epoch: true
  normalize_rewards: false
  precision: float32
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
  keep: 1
evaluation:
  explore: false
