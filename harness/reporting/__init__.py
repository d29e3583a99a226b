"""Run directories in; a ranking, a page and a CSV out."""
