"""The shells on RLlib's RLModule stack, which runs PyTorch."""
