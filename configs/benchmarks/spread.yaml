preset: mappo
env:
  source: mpe2.simple_spread_v4
stop: {env_steps: 2_000_000}
