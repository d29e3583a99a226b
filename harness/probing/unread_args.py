"""Finds the keys of the environment's arguments that it would ignore.

The config dict shows which keys have been read. For a key that may be read later, or from a copy of
the dict, the environment's code is searched for its name.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness import usercode
from harness.config import Experiment
from harness.config.document import code_references, leaves
from harness.envs.adapters import EnvAdapter, layers_of
from harness.envs.layout import EnvLayout
from harness.envs.schedule import Args, EnvVariant
from harness.errors import ConfigError
from harness.probing.random_play import RandomPlay
from harness.probing.shared_state import ReachableState
from harness.wording import closest

EPISODES, STEPS, SECONDS = 3, 10_000, 2.0
"""How long an environment is played at random for an argument that it has not read yet."""
_LOOKUPS = ("get", "pop", "setdefault")
_SETTERS = {"setattr", "__dict__", "vars", "globals", "SimpleNamespace", "Namespace"}


class _Names(NamedTuple):
    """Those in some source files."""

    strings: set[str]
    """Any that could be looked up, and the fixed parts of f-strings."""
    keys: set[str]
    """Those that are looked up, or written as a dict's keys."""
    parameters: set[str]
    """Also keywords and annotated fields."""
    got: set[str]
    """The attributes and variables that are read."""
    assigned: set[str]

    def takes(self, key: str) -> bool:
        """Whether the code may use a key of that name in a dict that it has copied."""
        sets_attributes = not _SETTERS.isdisjoint(self.got)
        is_attribute = key in self.got and (sets_attributes or key not in self.assigned)
        return is_attribute or _is_among(key, self.strings | self.keys | self.parameters)


class UnreadArgs:
    """Is shown each copy before it is closed."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._given, self._read, self._copied, self._nested = (set[str]() for _ in range(4))
        self._files, self._packages, self._advice = set[Path](), set[Path](), ""

    def look_at(self, adapter: EnvAdapter) -> None:
        config = adapter.config
        self._given |= dict.keys(config)
        self._copied |= config.copied
        self._read |= dict.keys(config) - config.unread - config.copied
        for name, _ in leaves({k: v for k, v in dict.items(config) if isinstance(v, dict)}):
            parts = name.split(".")
            self._nested |= {".".join(parts[: n + 1]) for n in range(1, len(parts))}
        if adapter.schedule:
            self._advice = self._advice or adapter.schedule.advice(adapter)
        if not self._files and (self._given - self._read or self._nested):
            self._find_code(adapter)

    def report(self, layout: EnvLayout, only: EnvVariant | None) -> None:
        """Add to the layout's refusals and notes. What a command has just assigned is an error."""
        suspects = sorted((self._given - self._read) | self._nested)
        names = _names_in(self._files if suspects else ())
        for path in suspects:
            text, is_sure = self._judged(path, names)
            home = self._home(path)
            if is_sure and only and _gives(only.pinned, path) and home == "env.args":
                raise ConfigError(f"{home}.{path} {text}")
            if text:
                (layout.refusals if is_sure else layout.notes).append(f"{home}.{path} {text}")

    def _judged(self, path: str, names: _Names) -> tuple[str, bool]:
        """What to say of the key, and whether it is sure to be ignored."""
        parent, _, key = path.rpartition(".")
        is_unseen = bool(parent) or key in self._copied
        if is_unseen and names.takes(key):
            return "", False
        in_packages = (file for folder in self._packages for file in folder.rglob("*.py"))
        wider = _names_in(in_packages, containing=key)
        others = set() if parent else names.parameters | (names.assigned & names.got)
        candidates = (names.keys | wider.keys | others) - {key}
        close = closest(key, candidates, 0.8 if is_unseen else 0.7)
        hint = f"Did you mean {close}?" if close else "Correct it, or remove it."
        is_named = _is_among(key, names.strings | wider.strings | self._read)
        if is_unseen:
            if is_named or wider.takes(key) or (parent and not close):
                return "", False
            if close:
                return f"would be ignored: the environment's code never looks it up. {hint}", True
            return "is looked up nowhere in the environment's code. Is it spelled right?", False
        if is_named and not self._advice:
            return "has not been read by the environment so far. Is it spelled right?", False
        return f"would be ignored: the environment does not read it. {hint}{self._advice}", True

    def _home(self, path: str) -> str:
        """The setting that gives it."""
        experiment = self._experiment
        stages = experiment.curriculum.stages if experiment.curriculum else ()
        homes = {f"curriculum.stages.{n}.args": each.args for n, each in enumerate(stages)}
        homes["env.randomize"] = dict.fromkeys(experiment.env.randomize)
        homes["evaluation.args"] = experiment.evaluation.args
        return next((home for home, args in homes.items() if _gives(args, path)), "env.args")

    def _find_code(self, adapter: EnvAdapter) -> None:
        *_, innermost = adapter.env, *layers_of(adapter.env)
        own = {type(getattr(innermost, "unwrapped", innermost)).__module__}
        own.add(self._experiment.env.source.partition(":")[0])
        self._files = _files_of(own | ReachableState(adapter.env).modules)
        references = (each for _, each in code_references(self._experiment.model_dump()))
        self._files |= set(filter(None, map(usercode.file_of, references)))
        packages = _files_of(name.partition(".")[0] for name in own)
        self._packages = {
            each.parent
            for each in packages
            if each.name == "__init__.py" and usercode.is_library(each)
        }


def play_until_read(play: RandomPlay, keys: set[str]) -> set[str]:
    """Returns those of the keys that the environment still has not read in its config dict."""
    for _ in play.up_to(STEPS if keys else 0, SECONDS, EPISODES):
        if not (keys := keys & play.env.adapters[0].config.unread):
            break
    return keys


def _gives(args: Args, path: str) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for name, _ in leaves(args))


def _is_among(key: str, names: set[str]) -> bool:
    """Numbers in a name may differ, and a `{}` stands for what an f-string fills in."""
    plain = re.sub(r"\d+", "0", key)
    for name in names:
        first, brace, rest = name.partition("{}")
        last = rest.rpartition("{}")[2]
        if brace and len(first + last) > 2 and key.startswith(first) and key.endswith(last):
            return True
    return plain in {re.sub(r"\d+", "0", name) for name in names}


def _files_of(modules: Iterable[str]) -> set[Path]:
    own = (name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in own)
    return {Path(each) for each in files if each and each.endswith(".py")}


def _names_in(files: Iterable[Path], containing: str = "") -> _Names:
    names = _Names(set(), set(), set(), set(), set())
    for file in files:
        with suppress(OSError, SyntaxError, ValueError):
            if containing.encode() in (source := file.read_bytes()):
                _add_names(ast.parse(source), names)
    return names


def _add_names(tree: ast.AST, names: _Names) -> None:
    written: set[ast.AST | None] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str() as text) if node not in written:
                names.strings.add(text)
            case ast.JoinedStr(parts):
                names.strings.add("".join(next(_texts([each]), "{}") for each in parts))
            case ast.Dict(keys):
                names.keys.update(_texts(keys))
                written.update(keys)
            case ast.Subscript(slice=key, ctx=context):
                names.keys.update(_texts([key]))
                written.add(key if isinstance(context, ast.Store) else None)
            case ast.Call(ast.Attribute(attr=method), arguments) if method in _LOOKUPS:
                names.keys.update(_texts(arguments[:1]))
            case ast.Call(ast.Name("getattr"), arguments):
                names.keys.update(_texts(arguments[1:2]))
            case ast.AnnAssign(ast.Name(name)) | ast.arg(name) | ast.keyword(str() as name):
                names.parameters.add(name)
            case ast.Attribute(attr=name, ctx=context) | ast.Name(name, context):
                (names.assigned if isinstance(context, ast.Store) else names.got).add(name)


def _texts(nodes: Iterable[ast.AST | None]) -> Iterator[str]:
    constants = (each.value for each in nodes if isinstance(each, ast.Constant))
    return (each for each in constants if isinstance(each, str))
