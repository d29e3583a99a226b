extends: kuhn.yaml
env:
  args: {game: leduc_poker}
stop: {env_steps: 2_000_000}
