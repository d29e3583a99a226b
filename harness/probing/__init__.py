"""Steps an environment before training, to find its layout and its faults."""
