# A learning-rate grid, with three seeds at each point.
extends: simple_spread.yaml
name: simple-spread-sweep
seeds: [0, 1, 2]
search:
  space:
    training.lr: {grid: [7e-6, 7e-5, 7e-4]}
stop: {env_steps: 200_000}
