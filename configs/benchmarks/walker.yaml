# Needs the package mujoco.
preset: standard
env: {source: Walker2d-v5}
stop: {env_steps: 1_000_000}
