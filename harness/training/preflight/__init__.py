"""The checks and the planning that come before Ray starts."""
