"""Several copies of an environment stepped together, with each policy's agents as one batch."""
