# Needs the package mujoco.
preset: standard
env: {source: Hopper-v5}
stop: {env_steps: 1_000_000}
