"""Ranks and plots runs: as a file, as a live page, and as data."""
