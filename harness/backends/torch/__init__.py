"""PyTorch, on RLlib's RLModule stack."""
