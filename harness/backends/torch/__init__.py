"""PyTorch, with models that are RLlib's TorchRLModule."""
