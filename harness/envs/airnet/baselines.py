"""A hand-written policy for airnet, which the quick-start has as its baseline."""

from typing import Any

import numpy as np

from harness.envs.airnet.links import TERMINALS


def greedy(observation: dict[str, Any]) -> np.ndarray:
    """An aircraft aims one terminal at the neighbour with the fewest hops that has room for it.

    Its other terminals stay free, and so do all of a station's.
    """
    own, action, costs = observation["own"], np.zeros(TERMINALS, np.int64), {}
    for number, other in enumerate(() if own["station"] else observation["neighbours"], 1):
        # Keeping a link beats seeking a shorter path: several aircraft would aim at one terminal.
        if other["linked"] and other["hops"][0] < own["hops"][0]:
            costs[number] = -1
        elif not other["linked"] and other["online"] and other["spare"][0] > 0:
            costs[number] = other["hops"][0]
    action[0] = min(costs, key=costs.__getitem__, default=0)
    return action
