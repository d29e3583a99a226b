"""Turns Pydantic's validation errors into sentences that name the setting and the fix."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from harness.config.renames import HINTS
from harness.config.settings import Experiment
from harness.config.types import Section
from harness.config.yaml_io import Key
from harness.wording import closest

MAX_PROBLEMS = 50
"""The most problems that one error message lists."""
_INTERNAL = ("scale_bounds", "is_lenient")
_EXAMPLES = dict.fromkeys(("env", "source"), "env: {source: airnet}") | {
    "agents": "agents: 'ac_*'",
    "metric": "score: {metric: info/collisions, mode: min}",
    "wrappers": "wrappers: [{source: 'supersuit:resize_v1', args: {x_size: 42, y_size: 42}}]",
    "stages": "stages: [{args: {aircraft: 4}, until: 0.9}, {args: {aircraft: 16}}]",
}
"""For each required setting."""


class Problem(NamedTuple):
    path: str
    text: str
    key: Key = ()
    """The path's names, where one may hold a dot."""

    def __str__(self) -> str:
        return f"{self.path} {self.text}"


def describe(error: ValidationError) -> Iterator[Problem]:
    for finding in error.errors(include_url=False)[: 2 * MAX_PROBLEMS]:
        key = tuple(str(part) for part in finding["loc"])
        if key[0] == "policies" and len(key) > 1:
            # `policies` is a union, and key[1] names its member. Only the dict's errors are useful.
            if "dict[" not in key[1]:
                continue
            key = (key[0], *key[2:])
        text = _text(key, finding["type"], finding["msg"], finding["input"])
        yield Problem(".".join(key), text, key)


def _text(key: Key, kind: str, message: str, value: Any) -> str:
    shown = "empty" if value is None else repr(value)
    shown = shown if len(shown) <= 60 else shown[:57] + "..."
    if key == ("policies",):
        return f"must be shared, per_agent or a block of policies, not {shown}."
    if key[-2:] == ("model", "use_lstm"):  # It is left only beside another `rnn`.
        return "disagrees with rnn. Remove use_lstm."
    if kind in ("extra_forbidden", "invalid_key"):
        return f"is not a setting.\n  {_advice(key)}"
    if kind == "missing" and not key[-1].isdigit():
        example = _EXAMPLES["wrappers" if "wrappers" in key else key[-1]]
        return f"is missing. Write, for example: {example}"
    if kind in ("model_type", "dict_type"):
        names = _names_at(key)
        example = f", such as {{{names[0]}: ...}}" if names else ""
        return f"must be a block of settings{example}, not {shown}."
    message = message.removeprefix("Value error, ").replace("Input should", "must")
    message = message.split(", unable to")[0].replace(" after validation", "")
    return f"is {shown}: {message[0].lower()}{message[1:]}."


def sections(
    model: type[Section] = Experiment, at: Key = ()
) -> Iterator[tuple[Key, type[Section]]]:
    """Every block of settings with its path, in which `*` stands for a name that the user picks."""
    yield at, model
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            yield from sections(info.annotation, (*at, name))
        elif inner := _section_within(info.annotation):
            yield from sections(inner, (*at, name) if info.default is None else (*at, name, "*"))


def _section_within(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_within, get_args(annotation))), None)


def _names_at(key: Key) -> list[str]:
    for path, model in sections():
        if len(path) == len(key) and all(a in ("*", b) for a, b in zip(path, key, strict=True)):
            fields = model.model_fields.items()
            return [info.alias or name for name, info in fields if name not in _INTERNAL]
    return []


def _advice(key: Key) -> str:
    name, valid = key[-1], _names_at(key[:-1])
    if name.isdigit():
        return "A comma separates entries here. Write numbers with a decimal point and no comma."
    paths = [(*path, name) for path, _ in sections() if name in _names_at(path) and "*" not in path]
    suggestion = HINTS.get(name) or (".".join(paths[0]) if paths else None)
    if suggestion and key[0] == "policies" and suggestion.startswith(("model.", "training.")):
        suggestion = f"policies.{key[1]}.{suggestion}"
    if suggestion:
        return f"Its home is {suggestion}."
    if close := closest(name, [*valid, *HINTS], 0.7):
        return f"Did you mean {close if close in valid else HINTS[close]}?"
    return f"The settings here are: {', '.join(valid)}."
