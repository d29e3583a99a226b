# Three agents cover three landmarks: mpe2's PettingZoo environment, as it ships.
name: simple-spread
preset: standard
env:
  source: mpe2.simple_spread_v4
  args: {N: 3, max_cycles: 25}
stop: {env_steps: 400_000}
