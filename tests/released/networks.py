"""Networks whose weights each framework stored in an order or a layout of its own, up to format 5.

For each, tests/stored/format-5/networks-FRAMEWORK.npz has random `weights` in that framework's
form, and what its native network gave for some `rows`: their `values`, and the `logits` of a
second step on the same rows in reverse.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete

from harness.envs import Repeated

SMALL = {"encoder": "attention", "attention_size": 2, "conv_filters": [[2, 3, 4], [3, 2, 2]]}
RECURRENT = SMALL | {"lstm_cell_size": 2}
MODELS = {
    "default filters": {"fcnet_hiddens": [1], "vf_share_layers": True},
    "only heads": SMALL | {"fcnet_hiddens": [], "vf_share_layers": True, "free_log_std": True},
    "only a gru": RECURRENT | {"fcnet_hiddens": [], "rnn": "gru"},
    "norms and an lstm": RECURRENT | {"fcnet_hiddens": [3, 3], "layer_norm": True, "rnn": "lstm"},
}


class Pictures(gymnasium.Env):
    """The default filters give its images one layer and two. Its actions point into both lists."""

    observation_space = Dict(
        a=Box(0, 1, (8, 8, 1)),
        b=Box(0, 1, (2, 8, 18)),
        friends=Repeated(Box(-1, 1, (2,)), 3),
        foes=Repeated(Box(-1, 1, (1,)), 5),
    )
    action_space = Dict(picks=MultiDiscrete([4, 2, 5, 3]), dial=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def settings_of(name):
    return {"preset": "rllib", "env": {"source": f"{__file__}:Pictures"}, "model": MODELS[name]}


def arrays_of(stored, name, part):
    prefix = f"{name}/{part}/"
    return {k.removeprefix(prefix): np.float32(stored[k]) for k in stored if k.startswith(prefix)}
