extends: ../quickstart.yaml
name: airnet
stop: {iterations: null, time: 175}  # The last iteration ends within 3 minutes.
