"""Reads the `--grid PATH=A,B,C` options into the variants that they describe."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from harness.config.yaml_io import parse
from harness.errors import ConfigError
from harness.inference.evaluation import check_changeable

MAX_VARIANTS = 1000


@dataclass(frozen=True)
class Variant:
    texts: dict[str, str]
    """For each path of the grid, its value as the user typed it."""

    @property
    def assignments(self) -> list[str]:
        """The same as `--set` options."""
        return [f"{path}={text}" for path, text in self.texts.items()]

    @property
    def values(self) -> dict[str, Any]:
        return {path: parse(text, "--grid")[0] for path, text in self.texts.items()}

    def __str__(self) -> str:
        return " ".join(self.assignments)


def variants_of(options: Sequence[str], overrides: Sequence[str]) -> list[Variant]:
    """Every combination of the values. The last option's change fastest."""
    grid: dict[str, list[str]] = {}
    for option in options:
        path, texts = _read(option)
        for other in grid:
            if _contains(path, other) or _contains(other, path):
                raise ConfigError(
                    f"--grid {option} and --grid {other} set the same thing. List all its values "
                    "in one --grid."
                )
        for assignment in overrides:
            if _contains(path, assignment.partition("=")[0].strip()):
                raise ConfigError(
                    f"--set {assignment} would be ignored: --grid {path} replaces it."
                )
        grid[path] = texts
    if (count := math.prod(map(len, grid.values()))) > MAX_VARIANTS:
        raise ConfigError(f"--grid makes {count:,} variants, and the most is {MAX_VARIANTS:,}.")
    points = itertools.product(*grid.values())
    return [Variant(dict(zip(grid, point, strict=True))) for point in points]


def _contains(path: str, other: str) -> bool:
    return f"{other}.".startswith(f"{path}.")


def _read(option: str) -> tuple[str, list[str]]:
    path, _, listed = (part.strip() for part in option.partition("="))
    origin = f"--grid {option}"
    if not path or not listed:
        raise ConfigError(f"{origin}: write it as path=a,b,c, such as env.args.size=8,16,32.")
    check_changeable(path, origin)
    if (texts := _split(listed)) is None:
        raise ConfigError(
            f"{origin}: write YAML values with a comma between each two, such as 8,16 or "
            """[1,2],[3,4]. Text that has a comma or a bracket needs quotes: '"a,b",c'."""
        )
    seen = set()
    for text in texts:
        try:
            value = json.dumps(parse(text, origin)[0])
        except TypeError:
            raise ConfigError(f"{origin}: {text} is no number, text, list or block.") from None
        if value in seen:
            raise ConfigError(f"{origin}: it has {text} twice.")
        seen.add(value)
    return path, texts


def _split(listed: str) -> list[str] | None:
    """Split at the commas that are outside brackets and quotes, as YAML does in a list."""
    text = f"[{listed}]"
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    # YAML would pass over a comment, or a comma at the end.
    if not items or items[-1].end_mark.index != len(text) - 1:
        return None
    return [text[item.start_mark.index : item.end_mark.index] for item in items]
