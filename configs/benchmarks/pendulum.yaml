preset: standard
env: {source: Pendulum-v1}
stop: {env_steps: 198_000}  # The last batch ends within 200,000.
