"""The environment of layers.py, with another key for its mask, and an agent with other bounds."""

from gymnasium.spaces import Box, Dict, Discrete
from layers import Layers


class UnlikeLayers(Layers):
    action_spaces = {"custom": Dict(friend=Discrete(4), dial=Box(10, 20, (2,)))}

    def observe(self):
        observations, infos = super().observe()
        return observations, {a: {"rules": {"legal": i["action_mask"]}} for a, i in infos.items()}
