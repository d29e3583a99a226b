"""Runs the trials as a Tune experiment, and records what they report."""
