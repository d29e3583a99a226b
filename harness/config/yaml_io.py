"""Reads YAML into plain data, and remembers the line of every key."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from harness.errors import ConfigError

Key = tuple[str, ...]
Duplicate = tuple[str, str, str]
"""The `file:line`, the path and the message for a key that is set twice."""

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_MAX_CHARACTERS = 10_000_000
"""Of all values with their paths, once aliases are written out."""
_GROWTH_IN_A_RUN = 20
"""A run's file has its defaults, aliases and indents written out, and so may be larger."""
_MISPLACED_SPACE = re.compile(r"^\xa0|\xa0(#|$)|(^-|:)\xa0")
"""A no-break space where a space was meant, which YAML takes for a part of the name or value."""
_NO_BREAK = "it has a no-break space, as text from a web page may. Replace each with a space"


class _Loader(yaml.SafeLoader):
    """Safe YAML in which 5e-5 is a number, 010 is ten, and dates and 1:30 stay strings."""


_INT, _FLOAT, _DATE, _MERGE = (
    f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp", "merge")
)
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _DATE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(r"[-+]?((\d++(_\d++)*\.?\d*+|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF|nan|NaN|NAN))$"),
    list("-+0123456789."),
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value))


class _RLlibLoader(yaml.SafeLoader):
    """As `rllib train` read whole numbers: 010 is eight, and 0x10 and 1:30 are numbers too."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag != _DATE]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_RLlibLoader.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?(\d[\d_]*+\.?\d*+|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


class _Dumper(yaml.SafeDumper):
    """Quotes a string such as 1e5, which the loader would take for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?[\d_.]+([eE][-+]?\d+)?$"), list("-+0123456789.")
)


def dump(tree: Any, **style: Any) -> str:
    """YAML that `parse` reads back as it was."""
    return str(yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style))


def read_file(
    path: Path,
    twice: list[Duplicate] | None = None,
    *,
    as_rllib: bool = False,
    in_run: bool = False,
) -> tuple[dict[str, Any], dict[Key, str]]:
    """The file's settings, and `file:line` for each key."""
    room = _GROWTH_IN_A_RUN if in_run else 1
    try:
        with path.open("rb") as stream:
            content = stream.read(room * MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}.") from None
    if len(content) > room * MAX_BYTES:
        raise ConfigError(f"{path}: an experiment may be {MAX_BYTES:,} bytes at most.")
    data, lines = parse(content, str(path), twice, as_rllib=as_rllib, in_run=in_run)
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path}: expected settings, such as `env: {{source: airnet}}`.")
    return data or {}, {key: f"{path}:{line}" for key, line in lines.items()}


def parse(
    content: bytes | str,
    source: str,
    twice: list[Duplicate] | None = None,
    *,
    as_rllib: bool = False,
    in_run: bool = False,
) -> tuple[Any, dict[Key, int]]:
    """One YAML document and the line of each key in it. `source` is what errors name.

    A key that is set twice raises, unless `twice` is given to collect it.
    """
    found, room = [] if twice is None else twice, _GROWTH_IN_A_RUN if in_run else 1
    try:
        loader = _RLlibLoader(content) if as_rllib else _Loader(content)
        node = loader.get_single_node()
        lines: dict[Key, int] = {}
        characters = 0
        for count, (key, line, value) in enumerate(_walk(node, (), source, found)):
            text = value.value if isinstance(value, yaml.ScalarNode) else ""
            unquoted = (*key[-1:], text) if text and not value.style else key[-1:]
            if not in_run and any(map(_MISPLACED_SPACE.search, unquoted)):
                raise ConfigError(f"{source}:{line}: {_NO_BREAK}.")
            characters += sum(map(len, key)) + len(text)
            if count > room * MAX_VALUES:
                raise ConfigError(f"{source}: it expands to over {MAX_VALUES:,} values.")
            if characters > room * _MAX_CHARACTERS:
                raise ConfigError(f"{source}: it expands to over {_MAX_CHARACTERS:,} characters.")
            lines[key] = line
        if found and twice is None:
            raise ConfigError("\n".join(f"{where}: {path} {text}" for where, path, text in found))
        return loader.construct_document(node) if node else None, lines
    except yaml.MarkedYAMLError as error:
        where = f"{source}:{error.problem_mark.line + 1}" if error.problem_mark else source
        problem = str(error.problem)
        if "'\\t'" in problem:
            problem = "it has a tab, and YAML needs spaces"
        elif "\xa0" in (content if isinstance(content, str) else content.decode(errors="replace")):
            problem += f". Also, {_NO_BREAK}"
        elif error.problem_mark and "${" in (error.problem_mark.get_snippet() or ""):
            problem += '. Within brackets, a variable needs quotes: "${NAME}"'
        raise ConfigError(f"{where}: this is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: this is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{source}: it nests deeper than {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise ConfigError(f"{source}: this is not valid YAML: {error}.") from None


def _walk(
    node: Any, at: Key, source: str, twice: list[Duplicate], depth: int = 0
) -> Iterator[tuple[Key, int, Any]]:
    """The key, the line and the value's node of each entry."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*at, str(index)), item.start_mark.line + 1, item
            yield from _walk(item, (*at, str(index)), source, twice, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            name, line = key.value, key.start_mark.line + 1
            if not isinstance(name, str):
                raise ConfigError(f"{source}:{line}: a name must be text, not a list or a block.")
            if name.count(".") > MAX_DEPTH:
                raise RecursionError
            if key.tag == _MERGE:
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    yield at, line, None
                    yield from _walk(merged, at, source, twice, depth + 1)
                continue
            if name in seen:
                text = f"is already set on line {seen[name]}."
                twice.append((f"{source}:{line}", ".".join((*at, name)), text))
            seen[name] = line
            yield (*at, name), line, value
            yield from _walk(value, (*at, name), source, twice, depth + 1)
