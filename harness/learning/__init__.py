"""Turns rollouts into better weights: the trainer, advantages, losses and the learner."""
