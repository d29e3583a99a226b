"""airnet: aircraft and base stations aim radio terminals at each other to form a network."""

from typing import Any, Literal

import numpy as np

from harness.envs.airnet.dicts import AirNetDicts
from harness.envs.airnet.network import TERMINALS, AirNet
from harness.errors import ConfigError

__all__ = ["AirNet", "AirNetDicts", "greedy", "make"]


def make(
    aircraft: int = 16,
    stations: int = 2,
    max_steps: int = 100,
    cooperation: float = 0.2,
    face: Literal["arrays", "dicts"] = "arrays",
) -> AirNet | AirNetDicts:
    """The environment behind `env.source: airnet`. Its arguments are `env.args`."""
    for name, count in {"aircraft": aircraft, "stations": stations, "max_steps": max_steps}.items():
        if type(count) is not int or count < 1:
            raise ConfigError(f"env.args.{name} is {count!r}: must be a whole number from 1 up.")
    if not isinstance(cooperation, int | float) or not 0 <= cooperation <= 1:
        raise ConfigError(f"env.args.cooperation is {cooperation!r}: must be from 0 to 1.")
    if face not in ("arrays", "dicts"):
        raise ConfigError(f"env.args.face is {face!r}: must be arrays or dicts.")
    network = AirNet(aircraft, stations, max_steps, cooperation)
    return network if face == "arrays" else AirNetDicts(network)


def greedy(observation: dict[str, Any]) -> np.ndarray:
    """A hand-written policy, which the quick-start has as its baseline.

    An aircraft aims one terminal at the neighbour with the fewest hops that has room for it. Its
    other terminals stay free, and so do all of a station's.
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
