"""Serves trained policies, with no learning."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from harness.config.document import native_path
from harness.config.messages import describe
from harness.config.settings import Server
from harness.errors import ConfigError
from harness.inference import export, loading
from harness.inference.loading import LoadedPolicies
from harness.runs.reader import Location
from harness.sampling.external_episodes import ExternalEpisodes
from harness.serving.address import check_address


def open_policies(
    location: Location,
    trial: str | None,
    iteration: int | None,
    seed: int | None,
    explore: bool | None,
) -> LoadedPolicies:
    """Load the policies of a run, of a checkpoint in one, or of an export."""
    folder = native_path(str(location))
    if not export.is_export(folder):
        loaded = loading.load(location, trial, iteration, seed)
    elif trial is not None or iteration is not None:
        raise ConfigError(f"{location} is an export, which has no other trial or iteration.")
    else:
        loaded = export.read(folder, seed)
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
    from harness.serving.app import start_server
    from harness.serving.sessions import RequestBatcher

    try:
        settings = Server.model_validate(options)
    except ValidationError as error:
        raise ConfigError("\n".join(map(str, describe(error)))) from None
    url = check_address(settings)
    loaded = open_policies(location, trial, iteration, None, explore)
    stored = loaded.experiment.server.model_dump(include={"max_episodes", "episode_timeout"})
    settings = Server.model_validate(stored | options)
    for warning in loaded.warnings:
        say(f"Warning: {warning}")
    episodes = ExternalEpisodes(
        loaded.layout,
        loaded.experiment,
        loaded.actors,
        loaded.normalizers(),
        settings.max_episodes,
        greedy=loaded.greedy,
    )
    is_from_clients = loaded.experiment.env.is_external and not export.is_export(location)
    batcher = RequestBatcher(episodes, settings, may_lack_rewards=is_from_clients)
    with closing(start_server(batcher, settings)):
        say("Serving {trial}, iteration {iteration}, at {url}".format(**loaded.origin, url=url))
        while True:
            batcher.process_requests(settings.max_episodes)
