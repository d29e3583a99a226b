extends: kuhn.yaml
env:
  args: {game: leduc_poker}
stop: {env_steps: 1_000_000}
