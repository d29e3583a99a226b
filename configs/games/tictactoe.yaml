preset: selfplay
env: {source: pettingzoo.classic.tictactoe_v3}
stop: {env_steps: 1_500_000}
