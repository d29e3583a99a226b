preset: selfplay
env: {source: pettingzoo.classic.tictactoe_v3}
stop: {env_steps: 400_000}
