# The quick-start, with the list of neighbours read as a set and each terminal aimed per neighbour.
extends: quickstart.yaml
name: airnet-attention
model: {encoder: attention}
stop: {iterations: 100}
