# A first player learns against the frozen result of:
#   harness train configs/tictactoe.yaml --out runs/tictactoe
name: tictactoe-rematch
preset: standard
env:
  source: pettingzoo.classic.tictactoe_v3
policies:
  challenger: {agents: player_1}
  champion: {agents: player_2, init_from: ../runs/tictactoe, init_policy: learner, trainable: false}
stop: {env_steps: 100_000}
