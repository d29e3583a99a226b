# PettingZoo's tic-tac-toe, with its action masks. The learner moves second, against chance.
name: tictactoe
env:
  source: pettingzoo.classic.tictactoe_v3
policies:
  learner: {agents: player_2}
  chance: {agents: player_1, fixed: random}
model:
  fcnet_hiddens: [128, 128]
training:
  lr: 1e-3
  gamma: 0.95
  lambda: 0.9
  train_batch_size: 4000
  minibatch_size: 256
  num_epochs: 6
  clip_param: 0.2
  entropy_coeff: 0.01
  use_kl_loss: false
stop: {env_steps: 300_000}
