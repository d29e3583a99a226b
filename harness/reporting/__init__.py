"""Ranks the trials of runs, and writes the ranking as an HTML page and a CSV file."""
