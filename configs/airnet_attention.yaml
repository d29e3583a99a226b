# The quick-start for longer. Its preset reads the neighbours by attention, as this file says.
extends: quickstart.yaml
name: airnet-attention
model: {encoder: attention}
stop: {iterations: 300}
