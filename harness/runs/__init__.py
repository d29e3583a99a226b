"""Results in, the run directory out, and back."""
