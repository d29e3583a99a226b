"""TensorFlow, with models that are RLlib's TFModelV2."""

import os

from harness.backends import ENVIRONMENT

os.environ["TF_USE_LEGACY_KERAS"] = ENVIRONMENT["tensorflow"]["TF_USE_LEGACY_KERAS"]

import tensorflow as tf

# RLlib turns TensorFlow 2's behaviour off if it is the first to import it.
if not tf.executing_eagerly():
    tf.compat.v1.enable_v2_behavior()
