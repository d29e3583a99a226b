name: sweep
preset: rllib
algorithm: PPO
framework: tensorflow
env:
  source: source/games.py:Higher
  args: {}
  randomize: {}
  wrappers: []
  frame_stack: 1
  batched: auto
  normalize: true
  scale_bounds: always
  agent_id: false
  time_limit: bootstrap
  global_state: auto
  action_mask: auto
  team_reward: null
policies: shared
model:
  fcnet_hiddens:
  - 2
  lstm_cell_size: 2
training:
  train_batch_size: 24
sampler: auto
resources:
  gpu: none
  env_runners: 0
  envs_per_runner: 1
seeds:
- 0
search:
  space:
    algorithm:
      grid:
      - PPO
      - APPO
    model.use_lstm:
      grid:
      - true
stop:
  iterations: 3
checkpoint:
  every: 3
  keep: 1
