"""A run directory in; scores, actions, exports and a server out. None of it starts Ray."""
