"""The final evaluation: fresh episodes, common to all trials, choose checkpoints and rank trials.

`judge` starts it and stores what it finds. `rounds` decides who plays and for how long, `players`
plays in the worker processes, and `pool` shares the episodes out among those.
"""
