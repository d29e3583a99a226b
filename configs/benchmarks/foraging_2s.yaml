preset: standard
env:
  source: lbforaging:Foraging-2s-8x8-2p-2f-coop-v3
stop: {env_steps: 300_000}
