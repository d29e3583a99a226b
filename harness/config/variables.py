"""`${VARIABLE}` in settings, and the secrets that become such a variable as they are read.

The arguments for the user's code keep their variables until that code is called. So an experiment,
and all that is made from one, holds no secret. Every other setting takes its value as it is read.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from dotenv import dotenv_values

from harness import invocation, redaction
from harness.config import secret_store
from harness.config.yaml_io import MAX_BYTES, Key
from harness.errors import ConfigError

_VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Za-z_]\w*+)(?::-(?P<default>[^{}]*+))?\}")
_SECRET = re.compile(rf"\$\{{{secret_store.PREFIX}\w+\}}")
_ARGUMENTS = re.compile(
    r"((env|evaluation|env\.wrappers|curriculum\.stages)\.args|env\.randomize(?=\..*\.choice$)"
    r"|(policies\.[^.]+\.)?model\.custom_model_config|tracking\.mlflow(?=\.uri$))\."
)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(?P<real>(\.\d+)?([eE][-+]?\d{1,2})?)")
_RANDOM = re.compile(r"(?<![^\W_])(?=[^\W\d_]*+\d)(?=\d*+[^\W\d_])[^\W_]{16}")
"""A long word of both letters and digits."""
_NUMERIC = "NUMBER_"


def taken_in(tree: Any, at: Key, where: Callable[[Key], str]) -> Any:
    """Settings as they were written, in the form that an experiment holds."""
    size = 0

    def take(key: Key, value: Any) -> Any:
        nonlocal size
        if names := _argument_names(key):
            return _without_secrets(names, value)
        if not isinstance(value, str):
            return value
        try:
            _refuse_secrets(value, _setting(key))
            value = _filled(value, _setting(key))
        except ConfigError as error:
            raise ConfigError(f"{where(key)}: {error}") from None
        if (size := size + len(value)) > 16 * MAX_BYTES:
            raise ConfigError(f"{where(key)}: the variables make the settings too long.")
        return value

    return _mapped(tree, take, at)


def as_written(tree: Any) -> Any:
    """An experiment's settings, in a form that `taken_in` turns back into them."""

    def escape(key: Key, value: Any) -> Any:
        is_plain = isinstance(value, str) and "${" in value and not _argument_names(key)
        return _VARIABLE.sub(r"$\g<0>", value) if is_plain else value

    return _mapped(tree, escape)


def hidden(by_path: dict[str, Any]) -> dict[str, Any]:
    """Values under dotted paths, which an older run may have stored with their secrets."""

    def hide(key: Key, value: Any) -> Any:
        return _without_secrets(_argument_names(key) or ["value"], value)

    return {path: _mapped(value, hide, (path,)) for path, value in by_path.items()}


def comparable(tree: Any) -> Any:
    """With every secret alike, as a new password makes no new task."""
    return _mapped(tree, lambda _, v: _SECRET.sub(redaction.BLANK, v) if isinstance(v, str) else v)


def revealed(tree: Any, at: Key = (), then: Callable[[str], str] = str) -> Any:
    """A copy of arguments with their variables filled in. `then` is applied to each text."""

    def reveal(key: Key, value: Any) -> Any:
        if not isinstance(value, str):
            return value if isinstance(value, int | float) else copy.deepcopy(value)
        if "${" not in value:
            return then(value)
        text, whole = _filled(value, setting := _setting(key)), _VARIABLE.fullmatch(value)
        for found in _VARIABLE.finditer(value):
            _remember(_filled(found[0], setting), found, setting)
        return _typed(text, whole["name"], setting, then) if whole else then(text)

    return _mapped(tree, reveal, at)


def values_in(tree: Any) -> dict[str, str]:
    """The variables of an experiment's arguments. Raises ConfigError if one is not set."""
    found: dict[str, str] = {}
    for key, text in arguments_in(tree):
        revealed(text, key)
        names = (each["name"] for each in _VARIABLE.finditer(text) if not each["escape"])
        found |= {name: value for name in names if (value := _value_of(name)) is not None}
    return found


def arguments_in(tree: Any, at: Key = ()) -> Iterator[tuple[Key, str]]:
    """Each text that the settings pass on to the user's code, with the key of its setting."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from arguments_in(value, (*at, str(name)))
    elif isinstance(tree, list | tuple):
        for value in tree:
            yield from () if isinstance(value, int | float) else arguments_in(value, at)
    elif isinstance(tree, str) and _argument_names(at):
        yield at, tree


def _mapped(tree: Any, change: Callable[[Key, Any], Any], at: Key = ()) -> Any:
    """A copy with each leaf changed. The items of a list have the list's key."""
    if isinstance(tree, dict):
        return {name: _mapped(value, change, (*at, str(name))) for name, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(
            # As in a command line's `--token VALUE`.
            _mapped(value, change, (*at, str(before)) if _is_secret_option(before) else at)
            for before, value in zip([None, *tree], tree, strict=False)
        )
    return change(at, tree)


def _is_secret_option(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("--") and redaction.has_secret_name(item)


def _setting(key: Key) -> str:
    """The dotted path, which for a searched value is that of the setting that it is given to."""
    if key[:2] == ("search", "space") and len(key) > 3:
        return ".".join((key[2], *key[4:]))
    return ".".join(key)


def _argument_names(key: Key) -> list[str]:
    """The names below `args`, or the like. Empty for a setting that harness itself reads."""
    if not (found := _ARGUMENTS.match(setting := _setting(key))):
        return []
    return setting[found.end() :].removesuffix(".choice").split(".")


def _without_secrets(names: list[str], value: Any) -> Any:
    """The value with a variable in place of each secret that is written in it."""
    text = str(value)
    if redaction.is_secret(names, value) and not _VARIABLE.search(text):
        kind = "" if isinstance(value, str) else _NUMERIC
        return f"${{{secret_store.name_for(text, kind)}}}"
    if not isinstance(value, str):
        return value

    def without_default(found: re.Match[str]) -> str:
        """A variable cannot be another's default, so the one that holds now takes its place."""
        default = found["default"] or ""
        if found["escape"] or (own := _without_secrets(names, default)) == default:
            return found[0]
        return f"${{{found['name']}}}" if _value_of(found["name"]) else str(own)

    text = _VARIABLE.sub(without_default, text)
    masked = _VARIABLE.sub(lambda found: "\0" * len(found[0]), text)
    for start, end in reversed(list(redaction.spans_within(masked))):
        if "\0" not in (secret := masked[start:end]) and not os.path.exists(secret):
            text = f"{text[:start]}${{{secret_store.name_for(secret)}}}{text[end:]}"
    return text


def _value_of(name: str) -> str | None:
    for value in (secret_store.value_of(name), os.environ.get(name)):
        if value is not None:
            return value
    # Compose passes on only the variables that its file names, so it says where the others are.
    file = os.environ.get("HARNESS_ENV_FILE")
    return dotenv_values(file, encoding="utf-8-sig").get(name) if file else None


def _filled(text: str, setting: str) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found["escape"]:
            return found[0][1:]
        value = _value_of(name := found["name"])
        if found["default"] is not None:
            return value or found["default"]
        if value is None:
            raise ConfigError(_is_unset(name, setting))
        return value

    return _VARIABLE.sub(value_of, text) if "${" in text else text


def _refuse_secrets(text: str, setting: str) -> None:
    """For a setting that is stored with its value. A short number is no secret by any name."""
    for found in _VARIABLE.finditer(text):
        name, value = found["name"], _value_of(found["name"])
        if found["escape"] or not value or re.fullmatch(r"[-\d.e]{1,5}", value):
            continue
        is_named_so = any(_is_for_a_secret(f"_{word}", "") for word in (name, *name.split("_")))
        is_random = _RANDOM.search(value) and not os.path.exists(value)
        has_one = any(redaction.spans_within(value)) or redaction.blanked(value) != value
        if is_named_so or is_random or has_one:
            raise ConfigError(
                f"{setting} is stored with its value, and {name} may hold a secret. Pass a secret "
                f'in env.args. If it is none, let the shell fill it in: --set "{setting}=${name}"'
            )


def _is_unset(name: str, setting: str) -> str:
    how = invocation.choose(f"Add {name}=VALUE to .env", f"Set it: export {name}=VALUE")
    if name.startswith(secret_store.PREFIX):
        return (
            f"{setting} has a secret, which is not kept in the run, and {secret_store.folder()} "
            f"lacks it. {how}, or give the whole setting with --set."
        )
    return (
        f"{setting} needs the variable {name}, which is not set. {how}. $${{{name}}} is plain text."
    )


def _remember(value: str, variable: re.Match[str], setting: str) -> None:
    """Any variable may be a secret, unless it is a plain word, a number or a path."""
    is_plain = re.fullmatch(r"[a-z_]+|[-\d.e]+", value) or os.path.exists(value)
    if not variable["escape"] and (not is_plain or _is_for_a_secret(variable["name"], setting)):
        redaction.remember(value)


def _is_for_a_secret(name: str, setting: str) -> bool:
    is_ours = name.startswith(secret_store.PREFIX)
    return (
        is_ours
        or name.upper().endswith("_KEY")
        or any(map(redaction.has_secret_name, (name, setting)))
    )


def _typed(text: str, name: str, setting: str, then: Callable[[str], str]) -> Any:
    """A variable that is a whole argument may be a number or a flag. A password stays text."""
    if _is_for_a_secret(name, setting) and not name.startswith(secret_store.PREFIX + _NUMERIC):
        return then(text)
    if number := _NUMBER.fullmatch(text):
        return float(text) if number["real"] else int(text)
    return text.lower() == "true" if text.lower() in ("true", "false") else then(text)
