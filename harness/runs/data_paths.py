"""The files and folders that an experiment's arguments name. They are not copied into a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from harness.config import Experiment
from harness.config.document import leaves
from harness.errors import ConfigError


def data_paths(experiment: Experiment) -> dict[str, str]:
    """The arguments that name a file or folder that exists on this machine."""
    return {
        key: text for key, text in _texts(experiment) if _is_a_path(text) and os.path.exists(text)
    }


@contextmanager
def missing_data_named(recorded: dict[str, str], experiment: Experiment) -> Iterator[list[str]]:
    """Yield a warning for each missing path, and add those to any ConfigError in the block.

    A path may be an output, so a missing one is not an error by itself.
    """
    missing = [
        f"{key} is {text}, which is not on this machine. Repoint it: --set {key}=PATH"
        for key, text in _texts(experiment)
        if not os.path.exists(text) and (recorded.get(key) == text or os.path.isabs(text))
    ]
    try:
        yield missing
    except ConfigError as error:
        raise ConfigError("\n".join([str(error), *missing])) from error.__cause__


def texts_in(experiment: Experiment) -> list[str]:
    """The arguments that may name a file."""
    return [text for _, text in _texts(experiment)]


def _is_a_path(text: str) -> bool:
    return text not in ("", ".", "..") and "\0" not in text


def _texts(experiment: Experiment) -> Iterator[tuple[str, str]]:
    tree = experiment.model_dump(include={"env", "model", "policies"})
    for key, value in leaves(tree):
        if isinstance(value, str) and (
            key.startswith("env.args.") or ".custom_model_config." in key
        ):
            yield key, value
