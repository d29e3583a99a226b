"""Observations in over HTTP, actions out: for training from outside simulators, and serving."""
