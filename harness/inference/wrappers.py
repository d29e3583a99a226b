"""An export holds no wrapper, so this finds out whether its policy would do without them."""

from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import layers_of
from harness.envs.schedule import EnvSchedule, without_draws
from harness.errors import ConfigError
from harness.inference import loading
from harness.inference.loading import LoadedPolicies
from harness.probing.probe import probe_env
from harness.probing.random_play import RandomPlay
from harness.runs.reader import Location
from harness.seeding import seeded_globally

EPISODES, STEPS = 8, 10


def why_needed(location: Location, trial: str, iteration: int) -> str | None:
    """Why a policy that is deployed without its wrappers might act wrongly, with no error."""
    try:
        with loading.playable(location, trial, iteration, 0) as host:
            env = host.experiment.env.model_copy(update={"wrappers": []})
            bare = host.experiment.model_copy(update={"env": env})
            found = probe_env(bare, only=host.variant).policies
            if all(
                name in found and found[name].env_observations.size != own.env_observations.size
                for name, own in host.layout.policies.items()
            ):
                return None  # The export refuses an observation of the unwrapped size.
            pairs = zip(_episodes(host, host.experiment), _episodes(host, bare), strict=True)
            if all(_are_alike(*pair, host) for pair in pairs):
                return None
    except ConfigError as error:
        return f"it cannot be played without them here ({str(error).splitlines()[0]:.200})"
    return "an episode goes otherwise without them"


class _Episode(NamedTuple):
    """Its first steps, under random actions."""

    observations: list[np.ndarray]
    rewards: list[np.ndarray]
    actions: list[str]
    """As they reached the innermost environment that can be seen."""
    innermost: type


def _episodes(host: LoadedPolicies, experiment: Experiment) -> list[_Episode]:
    schedule = EnvSchedule(experiment, without_draws(experiment, host.variant))
    with seeded_globally(0), closing(adapter := schedule.make(0)):
        *_, inner = adapter.env, *layers_of(adapter.env)
        actions, step = list[str](), getattr(inner, "step", None)
        if step and hasattr(inner, "__dict__"):

            def watched(action: Any) -> Any:
                actions.append(repr(action))
                return step(action)

            inner.step = watched
        found = []
        for seed in range(EPISODES):
            actions.clear()
            polls = islice(RandomPlay(experiment, host.layout, adapter, seed).one_episode(), STEPS)
            timesteps = [each for polled in polls for each in polled.values()]
            seen, paid = [t.observations for t in timesteps], [t.rewards for t in timesteps]
            found.append(_Episode(seen, paid, actions.copy(), type(inner)))
        return found


def _are_alike(wrapped: _Episode, bare: _Episode, host: LoadedPolicies) -> bool:
    """Compare the steps that both have, as a time limit may cut one short.

    Rewards count where the policy reads them, or where they are the only sign of changed actions.
    """
    fields = ["observations"]
    sees_actions = wrapped.actions and wrapped.innermost is bare.innermost
    if sees_actions:
        fields.append("actions")
    if not sees_actions or any(each.previous_reward for each in host.layout.policies.values()):
        fields.append("rewards")
    return all(all(map(np.array_equal, getattr(wrapped, k), getattr(bare, k))) for k in fields)
