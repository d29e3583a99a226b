"""The shells on RLlib's Policy stack, the only one that runs TensorFlow."""

import harness.backends.tensorflow  # noqa: F401  It must import TensorFlow before RLlib does.
