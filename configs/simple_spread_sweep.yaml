# A learning-rate grid, with three seeds at each point.
extends: simple_spread.yaml
name: simple-spread-sweep
seeds: [0, 1, 2]
search:
  space:
    training.lr: {grid: [2e-5, 2e-4, 2e-3]}
stop: {env_steps: 50_000}
