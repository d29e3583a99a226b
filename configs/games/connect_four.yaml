preset: selfplay
env: {source: pettingzoo.classic.connect_four_v3}
stop: {env_steps: 5_000_000}
