extends: ../quickstart.yaml
name: airnet
stop: {iterations: null, env_steps: 64_000}
