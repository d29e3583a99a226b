"""A trial's results as one array for each metric, read fast enough for a long or a live run."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.result import PlottedResult
from harness.runs.s3 import bucket_copy
from harness.runs.trial_directory import RESULTS, TrialDirectory, parse_result

Row = dict[str, Any]
_BYTES_AT_ONCE = 1 << 17
"""Rows are parsed in chunks that fit the CPU's cache, which is much faster."""
_MAX_NAME = 1000
_NUMBERS = {int, float}
_REQUIRED = ("env_steps", "seconds/sampling", "seconds/learning", "seconds/environment")
_NOT_METRICS = {
    *("iterations", "env_steps", "score_age", "score_span", "pid", "timestamp", "timesteps_total"),
    *("training_iteration", "time_this_iter_s", "time_total_s"),
    *("time_since_restore", "iterations_since_restore"),
}


class History:
    """Metrics are named with `/` between levels. One is NaN in the iterations that lack it."""

    def __init__(self, trial: TrialDirectory) -> None:
        self.trial = trial
        self._start_over()
        self.update()

    def _start_over(self) -> None:
        self.last: Row = {}
        self.unreadable_lines, self.written_at = 0, 0.0
        self._offset, self._last_line, self._count = 0, b"", 0
        self._parts: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._configs: list[Any] = []
        self.resumed_at: list[int] = []
        """The environment steps after which a resume took over."""
        self._kept = np.zeros(0, int)

    def update(self) -> None:
        """Read the results that have been added since the last call."""
        path, self._changes = self.trial.path / RESULTS, self.trial.changes()
        bucket_copy.fetch(path)
        try:
            atomic.check_regular(path)
            with path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._start_over()  # A resume has gone back to a checkpoint.
                    file.seek(0)
                while lines := file.readlines(_BYTES_AT_ONCE):
                    if not self._add_lines(lines):
                        break
                self.written_at = os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            self._start_over()
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        # An iteration that was repeated after a fault counts as it went the last time.
        _, from_end = np.unique(self._in_file_order("iterations")[::-1], return_index=True)
        self._kept = self._count - 1 - from_end

    @property
    def metrics(self) -> list[str]:
        return [name for name in self._parts if name not in _NOT_METRICS]

    def count_of(self, name: str) -> int:
        """How many results have the metric."""
        return sum(int(np.isfinite(part).sum()) for _, part in self._parts.get(name, ()))

    def __len__(self) -> int:
        return len(self._kept)

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def __getitem__(self, name: str) -> np.ndarray:
        """`score` is what it is in the last iteration, even if a resume has changed that."""
        if name == "score":
            name = self.last.get("score_metric") or name
        if name not in ("score", "default_score"):
            return self._in_file_order(name)[self._kept]
        moved = self._in_file_order("default_score")
        return np.where(np.isnan(moved), self._in_file_order("score"), moved)[self._kept]

    @property
    def tasks(self) -> np.ndarray:
        """The number of the task that each iteration ran on."""
        tasks, iterations = np.zeros(len(self)), self["iterations"]
        for change in self._changes:
            tasks = np.maximum(tasks, np.where(iterations > change.iteration, change.task, 0))
        return tasks

    @property
    def configs(self) -> list[Any]:
        """The trial's config in Tune in each iteration. PBT changes it."""
        return [self._configs[at] for at in self._kept]

    def latest(self, name: str, count: int = 1) -> np.ndarray:
        """The metric's last values, on the last iteration's task and stage."""
        values, tasks, stages = self[name], self.tasks, np.nan_to_num(self["curriculum_stage"])
        is_wanted = np.isfinite(values) & (tasks == tasks[-1:]) & (stages == stages[-1:])
        return values[is_wanted][-count:]

    def _in_file_order(self, name: str) -> np.ndarray:
        values = np.full(self._count, np.nan)
        for start, part in (parts := self._parts.get(name, [])):
            values[start : start + len(part)] = part
        if 2 * sum(len(part) for _, part in parts) > self._count:  # A rare metric stays small.
            self._parts[name] = [(0, values)]
        return values

    def _add_lines(self, lines: list[bytes]) -> bool:
        """Returns False if the last line is only half written, and leaves that for later."""
        parsed = list(map(parse_result, lines))
        if not (is_whole := parsed[-1] is not None or lines[-1].endswith(b"\n")):
            del lines[-1], parsed[-1]
        if rows := [row for row in parsed if row]:
            self._add_rows(rows)
        self.unreadable_lines += sum(
            not (row or line.isspace()) for line, row in zip(lines, parsed, strict=True)
        )
        self._offset += sum(map(len, lines))
        self._last_line = lines[-1] if lines else self._last_line
        return is_whole

    def _add_rows(self, rows: list[Row]) -> None:
        configs = [row.pop("config", None) for row in rows]
        mixed: list[str] = []
        columns = dict(_columns(rows, mixed))
        # Validation is slower than all the rest, so check only one row if all have the same types.
        are_alike = not mixed and all(
            name in columns and not np.isnan(columns[name]).any() for name in _REQUIRED
        )
        for row in rows[:1] if are_alike else rows:
            where = f"{self.trial.path / RESULTS}, iteration {row['iterations']}"
            atomic.checked(row, PlottedResult, where)
        for name, values in columns.items():
            self._parts[name].append((self._count, values))
        for row, config in zip(rows, configs, strict=True):
            is_same = self._configs and config == self._configs[-1]
            self._configs.append(self._configs[-1] if is_same else config)  # To save memory.
            if self.last and row.get("trial_id") != self.last.get("trial_id"):
                self.resumed_at.append(self.last["env_steps"])  # Tune gives each start a new id.
            self.last, self._count = row, self._count + 1


def _columns(
    rows: list[Row], mixed: list[str], prefix: str = ""
) -> Iterator[tuple[str, np.ndarray]]:
    """Each numeric key's values. Keys whose values are of several kinds are added to `mixed`."""
    for key in sorted(set().union(*rows)):
        if len(prefix) + len(key) > _MAX_NAME:  # A long key would be repeated in each name below.
            continue
        values = [row.get(key) for row in rows]
        kinds = set(map(type, values)) - {NoneType}
        if len(kinds) > 1 and kinds != _NUMBERS:
            mixed.append(key)
            values = [each if type(each) in _NUMBERS else None for each in values]
            kinds &= _NUMBERS
        if kinds == {dict}:
            yield from _columns([each or {} for each in values], mixed, f"{prefix}{key}/")
        elif kinds and kinds <= _NUMBERS:
            with suppress(OverflowError):
                yield prefix + key, np.array(values, float)
