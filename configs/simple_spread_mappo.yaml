# MAPPO: the value function also sees the environment's state().
extends: simple_spread.yaml
name: simple-spread-mappo
model: {critic: central}
seeds: [0, 1, 2]
stop: {env_steps: 200_000}
