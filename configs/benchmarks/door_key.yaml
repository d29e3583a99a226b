# Needs the package minigrid.
preset: standard
env:
  source: minigrid:MiniGrid-DoorKey-5x5-v0
  wrappers: [{source: "minigrid.wrappers:FlatObsWrapper"}]
stop: {env_steps: 100_000}
