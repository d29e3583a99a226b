preset: standard
env:
  source: lbforaging:Foraging-8x8-2p-2f-coop-v3
stop: {env_steps: 400_000}
