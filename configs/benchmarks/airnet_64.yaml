# The curriculum's last stage from the start, for the same time.
extends: ../airnet_curriculum.yaml
name: airnet-64
env:
  args: {aircraft: 64, stations: 8}
curriculum: null
