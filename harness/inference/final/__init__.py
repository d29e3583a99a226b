"""The final evaluation: fresh episodes, common to all trials, choose checkpoints and rank trials.

`judge` starts it and stores what it finds. `rounds` and `picking` decide who plays and for how
long, and `pool` shares the episodes out among the worker processes.
"""
