"""TensorFlow, on RLlib's Policy stack."""

import os

from harness.backends import ENVIRONMENT

os.environ["TF_USE_LEGACY_KERAS"] = ENVIRONMENT["tensorflow"]["TF_USE_LEGACY_KERAS"]
