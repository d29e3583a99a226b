"""Presets: the YAML files in this folder, which a user's file is merged over."""

import copy
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import Any

from harness.config.document import Document, leaves, split
from harness.config.yaml_io import Key
from harness.errors import ConfigError

DEFAULT, UNTUNED = "standard", "rllib"
"""Where a user's setting leaves no place for a tuned value, the untuned one applies."""
_FILES = {file.stem: file for file in Path(__file__).parent.glob("*.yaml")}
_BY_ALGORITHM = ("appo", "training")


@cache
def _read(name: str) -> dict[str, Any]:
    return Document.read(_FILES[name]).data if name in _FILES else {}


def values_of(name: str) -> dict[str, Any]:
    """A preset's settings by their dotted paths, without those that depend on the algorithm."""
    left_out = {f"{block}.{key}" for key in _read(name).get("appo", ()) for block in _BY_ALGORITHM}
    return {path: copy.copy(value) for path, value in leaves(_read(name)) if path not in left_out}


def training_for(name: str, algorithm: str) -> dict[str, Any]:
    """The values that depend on the algorithm. A search may vary that, so each trial asks."""
    appo, ppo = (_read(name)[block] for block in _BY_ALGORITHM)
    return dict(appo) if algorithm == "APPO" else {key: ppo[key] for key in appo if key in ppo}


def default(path: str) -> Any:
    """A setting's value in the default preset."""
    return values_of(DEFAULT)[path]


def origin(name: str) -> str:
    """What messages give in place of a file and line."""
    return f"preset {name}"


def is_from_preset(document: Document, key: Key) -> bool:
    return document.origins.get(key) in {origin(name) for name in _FILES}


def is_tuned(document: Document, key: Key) -> bool:
    """Whether the value is our choice, and so may be fitted to the environment."""
    return is_from_preset(document, key) and document.origins[key] != origin(UNTUNED)


def applied(document: Document, blocks: Container[str] | None = None) -> Document:
    """The document with its preset's value for each setting that it leaves out, or for those in
    some of its top-level blocks."""
    name = str(document.data.get("preset", DEFAULT)).lower()
    where = document.where(("preset",))
    if document.is_stored and not where.startswith(document.source):
        raise ConfigError(
            f"{where} would be ignored: a run's experiment.yaml has every value written out. "
            "Set the preset in the file that the run was started from."
        )
    result, untuned = document.copy(), values_of(UNTUNED)
    values = {p: v for p, v in values_of(name).items() if blocks is None or split(p)[0] in blocks}
    for path, value in values.items():
        if _gives_way(document, path):
            _set_default(result, split(path), untuned[path], origin(UNTUNED))
        elif not _is_left_out(document, path):
            _set_default(result, split(path), value, origin(name))
    policies = document.data.get("policies")
    for policy in policies if isinstance(policies, dict) else ():
        if document.get(("policies", policy, "model", "custom")):
            for path in filter(_shapes_the_network, values):
                if is_tuned(result, split(path)):
                    key = ("policies", policy, *split(path))
                    _set_default(result, key, untuned[path], origin(UNTUNED))
    return result


def _shapes_the_network(path: str) -> bool:
    """A custom model may read these, and gets RLlib's values whatever the preset."""
    return path.startswith("model.") and path != "model.critic"


def _gives_way(document: Document, path: str) -> bool:
    """Whether the user has written another setting that the tuned value does not go with."""
    if path == "training.num_minibatches":
        training = document.get(("training",))
        is_written = isinstance(training, dict) and "minibatch_size" in training
        return is_written or _has(document, "training.minibatch_size")
    if path == "env.normalize":
        # A custom model may read masks and a list's flags, which standardising would spoil.
        return any(value and "model.custom." in f"{key}." for key, value in leaves(document.data))
    return _shapes_the_network(path) and _has(document, "model.custom")


def _is_left_out(document: Document, path: str) -> bool:
    """Whether the user has switched the setting's block off, or written a stop of their own."""
    if path.startswith("self_play."):
        return document.data.get("self_play", {}) in (None, False)
    rules = ("env_steps", "time", "return", "score")
    return path.startswith("stop.") and any(_has(document, f"stop.{rule}") for rule in rules)


def _has(document: Document, path: str) -> bool:
    """Whether the user has written the setting, or searches it."""
    return document.get(split(path)) is not None or bool(document.get(("search", "space", path)))


def _set_default(document: Document, key: Key, value: Any, origin: str) -> None:
    block = document.data
    for name in key[:-1]:
        if block.get(name) is None:
            block[name] = {}
        if not isinstance(block := block[name], dict):
            return  # Validation reports it.
    if key[-1] not in block or (key[0] == "stop" and block[key[-1]] is None):  # A run must end.
        block[key[-1]], document.origins[key] = value, origin
