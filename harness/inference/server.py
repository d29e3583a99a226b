"""Serves trained policies, with no learning."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from pydantic import ValidationError

from harness.config.document import native_path
from harness.config.messages import describe
from harness.config.settings import Server
from harness.errors import ConfigError
from harness.inference import export, loading
from harness.inference.loading import Trained
from harness.runs.reader import Location
from harness.sampling.external_episodes import Switchboard
from harness.serving.address import check_address


def open_trained(
    location: Location, trial: str | None, iteration: int | None, seed: int | None
) -> Trained:
    """From a run, a checkpoint in one, or an export."""
    folder = native_path(str(location))
    if not export.is_export(folder):
        return loading.load(location, trial, iteration, seed)
    if trial is not None or iteration is not None:
        raise ConfigError(f"{location} is an export, which has no other trial or iteration.")
    return export.read(folder, seed)


def serve(
    location: Location,
    options: dict[str, Any],
    trial: str | None,
    iteration: int | None,
    explore: bool,
    say: Callable[[str], None],
) -> None:
    """Answer requests until KeyboardInterrupt. `options` are the settings of `server`."""
    from harness.serving.app import Listener
    from harness.serving.sessions import Desk

    try:
        settings = Server.model_validate(options)
    except ValidationError as error:
        raise ConfigError("\n".join(map(str, describe(error)))) from None
    url = check_address(settings)
    trained = open_trained(location, trial, iteration, None)
    for warning in trained.warnings:
        say(f"Warning: {warning}")
    board = Switchboard(
        trained.layout,
        trained.experiment,
        trained.actors,
        trained.normalizers(),
        settings.max_episodes,
        explore=explore,
    )
    desk = Desk(board, settings)
    with closing(Listener(desk, settings)):
        say("Serving {trial}, iteration {iteration}, at {url}".format(**trained.origin, url=url))
        while True:
            desk.work(settings.max_episodes)
