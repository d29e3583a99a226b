name: layers
algorithm: PPO
framework: tensorflow
env:
  source: source/layers.py:Layers
  args: {}
  normalize: true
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
      critic: central
  shared:
    agents: shared
    model:
      fcnet_hiddens:
      - 2
      fcnet_activation: elu
      conv_filters:
      - - 1
        - 4
        - 4
      conv_activation: swish
      vf_share_layers: true
      free_log_std: true
      use_lstm: true
      lstm_cell_size: 2
      max_seq_len: 4
  dense:
    agents: dense
    model:
      fcnet_hiddens:
      - 3
      - 2
      free_log_std: false
      critic: central
  custom:
    agents: custom
    model:
      custom: source/custom_tensorflow.py:Custom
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
  critic: own
  custom: null
  custom_model_config: {}
training:
  lr: 0.03
  train_batch_size: 24
  minibatch_size: 24
  num_epochs: 2
  gamma: 0.99
  lambda_: 1.0
  shuffle_batch_per_epoch: true
  clip_param: 0.3
  vf_clip_param: 10.0
  vf_loss_coeff: 1.0
  entropy_coeff: 0.0
  grad_clip: null
  use_kl_loss: true
  kl_coeff: 0.2
  kl_target: 0.01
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
