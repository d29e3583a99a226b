"""Presets: the YAML files in this folder, which a user's file is merged over."""

import copy
from pathlib import Path
from typing import Any

from harness.config.document import Document, leaves, split
from harness.config.policy import Model
from harness.config.yaml_io import Key
from harness.errors import ConfigError

_FILES = {file.stem: file for file in Path(__file__).parent.glob("*.yaml")}


def values_of(name: str) -> dict[str, Any]:
    """A preset's settings by their dotted paths. `rllib` has none, as it is the defaults."""
    return dict(leaves(Document.read(_FILES[name]).data)) if name in _FILES else {}


def origin(name: str) -> str:
    """What messages give in place of a file and line."""
    return f"preset {name}"


def is_from_preset(document: Document, key: Key) -> bool:
    return document.origins.get(key) in {origin(name) for name in _FILES}


def applied(document: Document) -> Document:
    """The document with its preset's value for each setting that it leaves out."""
    name = str(document.data.get("preset")).lower()
    if document.is_stored:  # It holds the values that the preset had when the run began.
        if not (where := document.where(("preset",))).startswith(document.source):
            raise ConfigError(
                f"{where} would be ignored: a run's experiment.yaml has every value written out. "
                "Set the preset in the file that the run was started from."
            )
        return document
    result, values = copy.deepcopy(document), values_of(name)
    for path, value in values.items():
        if not _is_replaced(document, path):
            _set_default(result, split(path), value, origin(name))
    policies = document.data.get("policies")
    for policy in policies if isinstance(policies, dict) else ():
        if _get(document, ("policies", policy, "model", "custom")):
            for key in map(split, filter(_shapes_the_network, values)):
                if is_from_preset(result, key):
                    default = getattr(Model(), key[-1])
                    _set_default(result, ("policies", policy, *key), default, origin(name))
    return result


def _shapes_the_network(path: str) -> bool:
    """A custom model may read these, and gets the same values with a preset as without."""
    return path.startswith("model.") and path != "model.critic"


def _is_replaced(document: Document, path: str) -> bool:
    """Whether the user has written another setting that takes this one's place."""

    def has(other: str) -> bool:
        is_searched = _get(document, ("search", "space", other))
        return bool(is_searched) or _get(document, split(other)) is not None

    if path == "training.num_minibatches":
        training = _get(document, ("training",))
        is_written = isinstance(training, dict) and "minibatch_size" in training
        return is_written or has("training.minibatch_size")
    if path == "env.normalize":
        # A custom model may read masks and a list's flags, which standardising would spoil.
        return any(value and "model.custom." in f"{key}." for key, value in leaves(document.data))
    if path.startswith("self_play."):
        return document.data.get("self_play", {}) in (None, False)
    if path.startswith("stop."):
        return any(has(f"stop.{rule}") for rule in ("env_steps", "time", "return", "score"))
    return _shapes_the_network(path) and has("model.custom")


def _get(document: Document, key: Key) -> Any:
    found: Any = document.data
    for name in key:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _set_default(document: Document, key: Key, value: Any, origin: str) -> None:
    block = document.data
    for name in key[:-1]:
        if block.get(name) is None:
            block[name] = {}
        if not isinstance(block := block[name], dict):
            return  # Validation reports it.
    if key[-1] not in block:
        block[key[-1]], document.origins[key] = value, origin
