"""Writes the scores of evaluations as a CSV file, with a row for each."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.errors import ConfigError
from harness.runs.atomic import as_csv

_CONDITIONS = ("run", "trial", "iteration", "episodes", "seed", "explore")


class ScoreCsv:
    def __init__(self, path: Path) -> None:
        """Check now that the file can be written, rather than after the episodes are played."""
        self._path = path
        if os.path.isdir(path):
            raise ConfigError(f"--csv {path} is a folder. Name a file: {path / 'scores.csv'}")
        if not os.path.isdir(path.parent):
            raise ConfigError(f"--csv {path}: there is no folder {path.parent}.")
        if not os.access(target := path if os.path.exists(path) else path.parent, os.W_OK):
            raise ConfigError(f"--csv {path}: cannot write to {target.absolute()}.")

    def write(self, evaluations: Sequence[dict[str, Any]]) -> str:
        text = as_csv([row for scores in evaluations for row in _rows(scores)])
        try:
            self._path.write_bytes(text.encode(errors="replace"))
        except OSError as error:
            raise ConfigError(f"Cannot write {self._path}: {error.strerror}.") from None
        return str(self._path)


def _rows(scores: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The policy's, and then one for each baseline."""
    random = {f"random/{name}": value for name, value in _figures(scores["random"]).items()}
    conditions, values = {name: scores[name] for name in _CONDITIONS}, scores.get("values", {})
    named = {"baseline": None, "score": scores["score"]} if scores["baselines"] else {}
    yield values | named | _figures(scores) | random | conditions
    for name, each in scores["baselines"].items():
        compared = {key: each[key] for key in ("score", "difference", "low", "high", "verdict")}
        yield values | {"baseline": name} | _figures(each) | compared | conditions


def _figures(scores: dict[str, Any]) -> dict[str, Any]:
    figures = _returns(scores) | {"episode_len_mean": scores["episode_len_mean"]}
    figures |= {f"info/{key}": value for key, value in scores["info"].items()}
    if len(scores["policies"]) > 1:
        for name, policy in scores["policies"].items():
            figures |= {f"policies/{name}/{key}": value for key, value in _returns(policy).items()}
    return figures


def _returns(scores: dict[str, Any]) -> dict[str, Any]:
    low, high = scores["return_interval"] or (None, None)
    return {"return_mean": scores["return_mean"], "return_low": low, "return_high": high}
