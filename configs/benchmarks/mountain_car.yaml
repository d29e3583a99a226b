preset: standard
env: {source: MountainCar-v0}
stop: {env_steps: 1_000_000}
