"""Trained policies in use, with no learning: `harness.load_policy` and `harness serve`."""

import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from harness.config.messages import describe
from harness.config.settings import Server
from harness.envs.adapters import DictStep
from harness.errors import ConfigError, EnvError
from harness.inference import export
from harness.inference.games.players import Entry
from harness.inference.loading import LoadedPolicies
from harness.runs.reader import Location
from harness.sampling.external_episodes import ExternalEpisodes
from harness.serving.address import check_address

ByAgent = Mapping[Any, Any]


class Policy:
    """All of a run's policies, playing one episode at a time."""

    def __init__(self, loaded: LoadedPolicies) -> None:
        self._episodes = _episodes(loaded, 1)

    def act(
        self,
        observations: ByAgent,
        rewards: ByAgent | None = None,
        terminated: ByAgent | None = None,
        truncated: ByAgent | None = None,
        infos: ByAgent | None = None,
    ) -> dict[Hashable, Any]:
        """An action for each agent that has an observation and is not done.

        The arguments are what `step()` returns. Rewards are required for `lstm_use_prev_reward`,
        and infos if training had masks in them. Pass the two flags if an id can be used again.
        """
        if not isinstance(observations, Mapping):
            raise EnvError(
                f"act() takes observations by agent id, not {observations!r:.60}. A Gymnasium "
                "environment's one agent is called 'agent'."
            )
        given: Any = observations, rewards, terminated, truncated, infos
        step = self._episodes.check(DictStep(*given), self._episodes.is_first(0))
        return self._episodes.step({0: step})[0]

    __call__ = act

    def reset(self) -> None:
        """Forget every agent's state, before a new episode."""
        self._episodes.abandon(0)


def open_policies(
    location: Location,
    trial: str | None,
    iteration: int | None,
    seed: int | None,
    explore: bool | None,
) -> LoadedPolicies:
    """Load the policies of a run, of a checkpoint in one, or of an export."""
    loaded = Entry("the policy", os.fspath(location), trial, iteration).load(seed)
    if explore is None:
        return loaded
    return replace(loaded, greedy=frozenset(() if explore else loaded.layout.policies))


def serve(
    location: Location,
    options: dict[str, Any],
    trial: str | None,
    iteration: int | None,
    explore: bool | None,
    say: Callable[[str], None],
) -> None:
    """Answer requests until KeyboardInterrupt.

    `options` are the settings of `server`. Limits that are not among them are the run's.
    """
    from harness.serving.app import start_server  # `load_policy` needs no web framework.
    from harness.serving.sessions import RequestBatcher

    try:
        url = check_address(Server.model_validate(options))
    except ValidationError as error:
        raise ConfigError("\n".join(map(str, describe(error)))) from None
    loaded = open_policies(location, trial, iteration, None, explore)
    stored = loaded.experiment.server.model_dump(include={"max_episodes", "episode_timeout"})
    settings = Server.model_validate(stored | options)
    for warning in loaded.warnings:
        say(f"Warning: {warning}")
    episodes = _episodes(loaded, settings.max_episodes)
    is_from_clients = loaded.experiment.env.is_external and not export.is_export(location)
    batcher = RequestBatcher(episodes, settings, may_lack_rewards=is_from_clients)
    with closing(start_server(batcher, settings)):
        say("Serving {trial}, iteration {iteration}, at {url}".format(**loaded.origin, url=url))
        while True:
            batcher.process_requests(settings.max_episodes)


def _episodes(loaded: LoadedPolicies, slots: int) -> ExternalEpisodes:
    parts = loaded.layout, loaded.experiment, loaded.actors, loaded.normalizers()
    return ExternalEpisodes(*parts, slots, greedy=loaded.greedy)
