preset: standard
env: {source: Acrobot-v1}
stop: {env_steps: 200_000}
