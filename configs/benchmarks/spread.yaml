preset: mappo
env:
  source: mpe2.simple_spread_v4
stop: {env_steps: 600_000}
