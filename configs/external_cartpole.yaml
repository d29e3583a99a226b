# Learns from CartPoles that are programs of their own: scripts/cartpole_client.py.
name: external-cartpole
preset: standard
env:
  source: external
  observation_space: {box: {shape: [4]}}
  action_space: {discrete: 2}
training: {train_batch_size: 1000}  # Fewer steps to wait for, as each is a request.
stop: {return: 150, iterations: 100}
