"""RLlib's Algorithm and runners, as thin shells round the trainer and the rollout worker."""
