"""Steps environments with a policy's actor, and stores the experience as rollouts. NumPy only."""
