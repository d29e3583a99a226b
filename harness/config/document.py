"""Merges files and overrides into one tree of settings, and records where each was written."""

import copy
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from harness import redaction
from harness.config import variables
from harness.config.yaml_io import MAX_DEPTH, MAX_VALUES, Duplicate, Key, parse, read_file
from harness.errors import ConfigError
from harness.runs import migrate

_CODE_SETTINGS = re.compile(
    r"env\.source|(policies\.[^.]+\.)?model\.custom|policies\.[^.]+\.fixed"
    r"|rllib\.\w+\.(\w+_connector|callbacks_class)|env\.wrappers\.\d+(\.source)?"
    r"|self_play\.opponents(\.\d+)?"
)
_RUN_SETTINGS = re.compile(r"(policies\.[^.]+\.)?init_from")
_SCRIPT = re.compile(r"(?>.*\.py:)[^/\\]*|[\w.]+:[A-Za-z_]\w*|(?i:random)")
_USE_LSTM = re.compile(r"(search\.space\.)?(policies\.[^.]+\.)?model\.use_lstm")
_SPACE, _RANDOMIZE = ("search", "space"), ("env", "randomize")
_OPTIONAL = ("curriculum", "self_play", "score", "baselines")
"""The blocks that a null switches off."""
_LISTS_OF_CODE = ("env", "wrappers"), ("self_play", "opponents")


class Override(NamedTuple):
    """One `--set path=value`."""

    path: str
    text: str
    """The value, as YAML."""

    @classmethod
    def parse(cls, assignment: str) -> "Override":
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise ConfigError(f"{_shown(assignment)}: write path=value, such as training.lr=1e-4.")
        return cls(path.strip(), text)


def paths_of(assignments: Iterable[str]) -> list[str]:
    return [Override.parse(each).path for each in assignments]


def is_within(setting: str, paths: Iterable[str]) -> bool:
    """Whether the setting is one of those, or lies in the block of one."""
    return any(f"{setting}.".startswith(f"{path}.") for path in paths)


def _shown(assignment: str) -> str:
    return f"--set {redaction.blanked_command([assignment])[0]:.200}"


@dataclass
class Document:
    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, str] = field(default_factory=dict)
    """For each key, the `file:line` or the `--set` that it came from."""
    source: str = "the experiment"
    duplicates: list[Duplicate] = field(default_factory=list)
    is_stored: bool = False
    """Whether this is a run's stored file. An override may then make its other settings unused."""
    stored_file: str | None = None
    """The file that a run wrote, if this is one, is a copy of one, or extends one."""
    overridden: tuple[str, ...] = ()
    """The path of each `--set`."""

    @classmethod
    def read(
        cls, path: Path, children: tuple[Path, ...] = (), *, in_run: bool = False
    ) -> "Document":
        """A file, merged over the files that it extends."""
        if path.resolve() in [child.resolve() for child in children]:
            loop = " extends ".join(map(str, (*children, path)))
            raise ConfigError(f"{children[-1]}: `extends` makes a loop: {loop}.")
        if len(children) > MAX_DEPTH:
            raise ConfigError(f"{children[0]}: `extends` goes through over {MAX_DEPTH} files.")
        duplicates: list[Duplicate] = []
        is_in_run = in_run or path.with_name("summary.json").is_file()
        data, origins = read_file(path, duplicates, in_run=is_in_run)
        origins = {unaliased(key)[0]: where for key, where in origins.items()} | origins
        if is_from_run := in_run or migrate.is_stored_settings(data, path):
            migrate.settings(data, path)
            origins = {split(added): str(path) for added, _ in leaves(data)} | origins
        data = variables.taken_in(data, (), cls(origins=origins, source=str(path)).where)
        parent = data.pop("extends", None)
        if parent is None:
            document = cls()
        elif isinstance(parent, str):
            document = cls.read(path.parent / native_path(parent), (*children, path))
        else:
            raise ConfigError(f"{origins['extends',]}: extends must be the path of one file.")
        document.source, document.is_stored = str(path), in_run
        if is_from_run:
            document.stored_file = str(path)
        document.origins.update(origins)
        if parent and len(document.origins) > 2 * MAX_VALUES:
            raise ConfigError(f"{path}: with what it extends, it has over {MAX_VALUES:,} values.")
        document.duplicates += duplicates
        document.data = _merged(document.data, _normalized(data, (), path.parent), ())
        return document

    def override(self, assignment: str) -> "Document":
        """Apply one `path=value`, whose value is YAML."""
        (path, text), origin = Override.parse(assignment), _shown(assignment)
        value = variables.taken_in(parse(text, origin)[0], split(path), lambda _: origin)
        (key, value), origin = unaliased(split(path), value), redaction.blanked(origin)
        noted, space = replace(self, overridden=(*self.overridden, path)), self.get(_SPACE)
        for name, distribution in space.items() if isinstance(space, dict) else ():
            searched, _ = unaliased(split(str(name)))
            if searched == key and isinstance(distribution, dict):
                # The search would overrule a plain value, so narrow the search to this one value.
                kind = "grid" if "grid" in distribution else "choice"
                return noted.assign(f"search.space.{name}", {kind: [value]}, origin)
            if searched == key[:-1][: len(searched)]:
                raise ConfigError(
                    f"{origin} would be ignored: search.space replaces the whole of {name}. "
                    f"Write it in the values that are searched, or set {name} as a whole."
                )
        return noted.assign(".".join(key), value, origin)

    def get(self, key: Key) -> Any:
        """The value as it is written, or None."""
        found: Any = self.data
        for name in key:
            found = found.get(name) if isinstance(found, dict) else None
        return found

    def assign(self, path: str, value: Any, origin: str) -> "Document":
        """A copy with the value at a dotted path replaced."""
        return self.assign_all({path: (value, origin)})

    def assign_all(self, values: Mapping[str, tuple[Any, str]]) -> "Document":
        """Each value comes with its origin. The copy shares the blocks that do not change."""
        data, origins, replaced = dict(self.data), dict[Key, str](), set[Key]()
        copied = set[Key]()
        for path, (given, origin) in values.items():
            if path.count(".") >= MAX_DEPTH:
                raise ConfigError(f"{origin:.80}: its path has over {MAX_DEPTH} levels.")
            (key, value), block = unaliased(split(path), given), data
            for at in (key[:depth] for depth in range(1, len(key))):
                inner = _as_block(block.get(at[-1]), at)
                if inner is None or (at == ("policies",) and isinstance(inner, str)):
                    inner, origins[at] = {}, origin
                if not isinstance(inner, dict):
                    name = ".".join(at)
                    raise ConfigError(f"{origin}: {name} is not a block. Replace it: {name}=...")
                block[at[-1]] = inner if at in copied else dict(inner)
                copied.add(at)
                block = block[at[-1]]
            if isinstance(block.get(key[-1]), dict | list):
                replaced.add(key)
            block[key[-1]], origins[key] = _normalized(value, key, Path.cwd()), origin
        kept = self.origins
        for depth in set(map(len, replaced)):
            kept = {key: origin for key, origin in kept.items() if key[:depth] not in replaced}
        return replace(self, data=data, origins=kept | origins)

    def copy(self) -> "Document":
        return replace(self, data=copy.deepcopy(self.data), origins=dict(self.origins))

    def without(self, keys: Iterable[Key]) -> "Document":
        """A copy without those settings. A key inside a list removes the whole list."""
        result = self.copy()
        for key in keys:
            block = result.data
            while len(key) > 1 and isinstance(block.get(key[0]), dict):
                block, key = block[key[0]], key[1:]
            block.pop(key[0], None)
        return result

    def where(self, key: Key) -> str:
        """`file:line` or the `--set` that a key, or failing that its parent, came from."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, self.source)


def split(path: str) -> Key:
    """A dotted path as a key. The names in `search.space` hold dots of their own."""
    parts = tuple(path.split("."))
    return (*_SPACE, ".".join(parts[2:])) if parts[:2] == _SPACE and parts[2:] else parts


def native_path(text: str) -> Path:
    """A path as typed on Linux or Windows; WSL2 mounts `C:` at /mnt/c."""
    text = re.sub(r"^([A-Za-z]):[\\/]", lambda drive: f"/mnt/{drive[1].lower()}/", text)
    return Path(os.path.expanduser(text.replace("\\", "/")))


def code_references(tree: Any, at: Key = ()) -> Iterator[tuple[Key, str]]:
    """Every setting that names the user's code, with its value."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from code_references(value, (*at, str(name)))
    elif isinstance(tree, list) and at in _LISTS_OF_CODE:
        yield from code_references(dict(enumerate(tree)), at)
    elif isinstance(tree, str) and (
        is_script(tree) if at[:1] == ("baselines",) else _CODE_SETTINGS.fullmatch(".".join(at))
    ):
        yield at, tree


def is_script(baseline: str) -> bool:
    """Whether it is `random` or names code. Any other baseline is a run."""
    return bool(_SCRIPT.fullmatch(baseline))


def map_references(tree: Any, change: Any, at: Key = ()) -> Any:
    """A copy of the tree with `change` applied to each reference to code, searched ones too."""
    if at[:2] == _SPACE and len(at) == 4 and isinstance(tree, list):
        return [map_references(option, change, split(at[2])) for option in tree]
    if at in _LISTS_OF_CODE and isinstance(tree, list):
        return list(map_references(dict(enumerate(tree)), change, at).values())
    if isinstance(tree, dict):
        return {name: map_references(v, change, (*at, str(name))) for name, v in tree.items()}
    return change(tree) if any(code_references(tree, at)) else copy.deepcopy(tree)


def leaves(tree: Any, at: Key = (), sep: str = ".") -> Iterator[tuple[str, Any]]:
    """The path and the value of each leaf of nested dicts."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            yield from leaves(value, (*at, str(name)), sep)
    else:
        yield sep.join(at), tree


def rnn_for(use_lstm: Any) -> Any:
    """What RLlib's `use_lstm` means as `rnn`. A wrong value is passed on, for validation."""
    try:
        return "lstm" if TypeAdapter(bool).validate_python(use_lstm) else None
    except ValidationError:
        return use_lstm


def unaliased(key: Key, value: Any = None) -> tuple[Key, Any]:
    """A setting with our name for RLlib's `lambda` or `use_lstm`, the latter also in a search."""
    if key[-2:] == ("training", "lambda") and key[0] != "env":
        return (*key[:-1], "lambda_"), value
    if not _USE_LSTM.fullmatch(".".join(key)):
        return key, value
    if key[:2] != _SPACE:
        value = rnn_for(value)
    elif isinstance(value, dict):
        if value.get("randint") == [0, 2]:
            value = {"choice": [False, True]}  # The same draws.
        value = {k: list(map(rnn_for, v)) if isinstance(v, list) else v for k, v in value.items()}
    return (*key[:-1], key[-1].removesuffix("use_lstm") + "rnn"), value


def _normalized(tree: Any, at: Key, folder: Path) -> Any:
    """A copy with our names for RLlib's, and with absolute paths."""
    if at == ("include",) and isinstance(tree, str | list):
        here = glob.escape(str(folder.resolve()))
        return [
            os.path.normpath(here / native_path(each)) if each and isinstance(each, str) else each
            for each in ([tree] if isinstance(tree, str) else tree)
        ]
    if isinstance(tree, str) and _names_a_run(at, tree):
        return str((folder / native_path(tree)).resolve())
    if not isinstance(tree, dict):
        return map_references(tree, lambda text: _absolute_reference(text, folder), at)
    result: dict[Any, Any] = {}
    for name, given in tree.items():
        key, value = unaliased((*at, str(name)), given)
        if key[-1] != str(name):
            other = tree.get(key[-1])
            if name == "use_lstm" and other and value in (None, str(other).lower()):
                continue  # It agrees with `rnn`.
            if other is None:  # Otherwise both stay, and validation reports the extra one.
                name = key[-1]
        if value is not None or name not in result:
            result[name] = _normalized(value, key, folder)
    return result


def _names_a_run(at: Key, text: str) -> bool:
    """Whether the setting is a run's folder, and not a script or an address."""
    is_baseline = at[:1] == ("baselines",) and len(at) > 1 and text and not is_script(text)
    return "://" not in text and bool(is_baseline or _RUN_SETTINGS.fullmatch(".".join(at)))


def _absolute_reference(reference: str, folder: Path) -> str:
    """Make a reference to a file, or to a module that lies in `folder`, absolute."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):
        return f"{(folder / native_path(location)).resolve()}:{name}"
    if name.isidentifier() and all(part.isidentifier() for part in location.split(".")):
        module = folder.joinpath(*location.split("."))
        for file in (module.with_suffix(".py"), module / "__init__.py"):
            if file.is_file():
                return f"{file.resolve()}:{name}"
    return reference


def _as_block(value: Any, at: Key) -> Any:
    """`score: NAME` written out, so that a mode can be added to it."""
    return {"metric": value} if at == ("score",) and isinstance(value, str) else value


def _merged(base: Any, over: Any, at: Key) -> Any:
    base = _as_block(base, at)
    if over is None and isinstance(base, dict) and len(at) == 1 and at[0] not in _OPTIONAL:
        return base
    is_distribution = at[:2] in (_SPACE, _RANDOMIZE) and len(at) == 3
    if is_distribution or not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {name: _merged(base.get(name), v, (*at, name)) for name, v in over.items()}
