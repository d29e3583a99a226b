"""Environments and an `act` callable in, columns for each policy out. NumPy only."""
