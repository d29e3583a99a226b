"""Any environment in, one multi-agent form with flat arrays out.

The two names here are for environments to use. The modules beside this file are internal.
"""

from harness.envs.protocol import ArrayStep
from harness.envs.spaces import Repeated

__all__ = ["ArrayStep", "Repeated"]
