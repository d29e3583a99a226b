"""Adapts every supported environment API to one multi-agent form with flat arrays.

The two names here are for environments to use. The modules beside this file are internal.
"""

from harness.envs.adapters import ArrayStep
from harness.spaces.canonical import Repeated

__all__ = ["ArrayStep", "Repeated"]
