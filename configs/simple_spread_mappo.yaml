# MAPPO: a team reward, agent ids, and a critic that sees the environment's state().
extends: simple_spread.yaml
name: simple-spread-mappo
preset: mappo
seeds: [0, 1, 2]
stop: {env_steps: 200_000}
