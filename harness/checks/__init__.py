"""Everything that can be checked before training starts."""
