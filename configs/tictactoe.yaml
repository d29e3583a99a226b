# PettingZoo's tic-tac-toe, with its action masks. The learner moves second, against chance.
name: tictactoe
preset: standard
env:
  source: pettingzoo.classic.tictactoe_v3
policies:
  learner: {agents: player_2}
  chance: {agents: player_1, fixed: random}
stop: {env_steps: 300_000}
