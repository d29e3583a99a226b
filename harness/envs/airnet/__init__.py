"""airnet: aircraft and base stations aim radio terminals at each other to form a network."""

from typing import Literal

from harness.envs.airnet.baselines import greedy
from harness.envs.airnet.dicts import AirNetDicts
from harness.envs.airnet.network import AirNet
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
