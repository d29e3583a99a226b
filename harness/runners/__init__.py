"""The processes that sample, and how the trainer asks them for a batch."""
