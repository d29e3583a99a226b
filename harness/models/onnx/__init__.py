"""ONNX Runtime, which acts with every built-in network and learns the small ones on a CPU."""
