# Needs the package mujoco.
preset: standard
env: {source: Swimmer-v5}
stop: {env_steps: 500_000}
