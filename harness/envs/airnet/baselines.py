"""Baseline policies. They get a trained policy's observations, with a row for each seat."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.envs.airnet.links import TERMINALS
from harness.envs.airnet.network import NEIGHBOURS, AirNet

Baseline = Callable[[dict[str, Any], np.random.Generator], np.ndarray]


def random(observations: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    """Sample the whole action space, including neighbours that do not exist."""
    return rng.integers(1 + NEIGHBOURS, size=(len(observations["own"]["hops"]), TERMINALS))


def greedy(observations: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    """Each aircraft aims one terminal at the neighbour with the fewest hops that has room for it.

    The other terminals stay free, and so do all of a station's.
    """
    own, (neighbours, counts) = observations["own"], observations["neighbours"]
    hops, linked = neighbours["hops"][..., 0], neighbours["linked"] > 0
    is_uplink = linked & (hops < own["hops"])
    has_room = ~linked & (neighbours["spare"][..., 0] > 0) & (neighbours["online"] > 0)
    usable = (np.arange(NEIGHBOURS) < counts[:, None]) & (is_uplink | has_room)
    # Keeping a link beats seeking a shorter path: several aircraft would aim at one terminal.
    costs = np.where(usable, np.where(is_uplink, -1, hops), np.inf)
    actions = np.zeros((len(counts), TERMINALS), np.int64)
    actions[:, 0] = np.where(
        usable.any(axis=1) & (own["station"] == 0), 1 + costs.argmin(axis=1), 0
    )
    return actions


def score(env: AirNet, baseline: Baseline, episodes: int, seed: int = 0) -> dict[str, float]:
    """The mean return, and the mean share of aircraft with a path to a station."""
    rng, total, shares = np.random.default_rng(seed), 0.0, []
    for episode in range(episodes):
        step = env.reset_arrays(seed + episode)
        while not step.all_truncated:
            step = env.step_arrays(baseline(step.observations, rng))
            assert step.rewards is not None
            total += float(step.rewards.sum())
            shares.append(step.metrics["connected"])
    return {"return_mean": total / episodes, "connected": float(np.mean(shares))}
