"""Keeps the files that a run uses, and gives the user's code those copies later."""
