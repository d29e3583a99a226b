"""Sends results to MLflow in batches, from a thread, so that no trial waits for its server."""

import queue
import re
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from ray.tune.utils import flatten_dict

_MAX_NAME = 240
_REFUSED = re.compile(r"[^\w/. -]|^[./]|/$|(?<=/)(?=\.*(/|$))[./]")
"""Other signs than these, and whatever would make the name another as a path."""


def metric_name(name: str) -> str:
    """A name that MLflow takes. `delay (ms)` becomes `delay _ms_`."""
    return _REFUSED.sub("_", name[:_MAX_NAME])


@dataclass
class _Run:
    id: str | None = None
    """None until MLflow has made it."""
    unsent: deque[Metric] = field(default_factory=deque)
    names: dict[str, str] = field(default_factory=dict)
    """Our name for each of MLflow's."""

    def name_for(self, ours: str) -> str:
        if self.names.setdefault(name := metric_name(ours), ours) == ours:
            return name
        return f"{name}_{zlib.crc32(ours.encode(errors='replace')):08x}"


class MlflowLogger:
    """An error of the thread is raised by the next call."""

    def __init__(
        self, uri: str, experiment: str, tags: dict[str, str], *, has_fixed_params: bool
    ) -> None:
        """MLflow refuses a parameter that changes, so any that may is sent at the trial's end."""
        self._uri, self._experiment, self._tags = uri, experiment, tags
        self._has_fixed_params = has_fixed_params
        self._runs: dict[Any, _Run] = {}
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._error: Exception | None = None

    def setup(self, *arguments: Any, **info: Any) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def log_trial_start(self, trial: Any) -> None:
        if trial not in self._runs:  # PBT starts a trial again.
            run = self._runs[trial] = _Run()
            self._tasks.put(partial(self._create, run, str(trial)))
            if self._has_fixed_params:
                self._send_params(run, trial)
        self._raise_error()

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        run, now = self._runs[trial], int(1000 * time.time())
        run.unsent.extend(
            [
                Metric(run.name_for(name), float(value), now, result["timesteps_total"])
                for name, value in flatten_dict(result).items()
                if isinstance(value, int | float)
            ]
        )
        self._tasks.put(partial(self._send_metrics, run))
        self._raise_error()

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if run := self._runs.pop(trial, None):
            if not self._has_fixed_params:
                self._send_params(run, trial)
            self._tasks.put(partial(self._end, run, "FAILED" if failed else "FINISHED"))
        self._raise_error()

    def wait(self, seconds: float) -> bool:
        """Whether everything has been sent within that time."""
        self._tasks.put((done := threading.Event()).set)
        if is_done := done.wait(seconds):
            self._raise_error()
        return is_done

    def close(self) -> None:
        self._tasks.put(None)

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _send_params(self, run: _Run, trial: Any) -> None:
        params = [Param(metric_name(k), str(v)) for k, v in flatten_dict(trial.config).items()]
        self._tasks.put(partial(self._send, run, params=params))

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                self._error = self._error or error

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(self._uri)

    @cached_property
    def _experiment_id(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment)
        return found.experiment_id if found else self._client.create_experiment(self._experiment)

    def _create(self, run: _Run, name: str) -> None:
        tags = self._tags | {"trial_name": name}
        run.id = self._client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id

    def _send_metrics(self, run: _Run) -> None:
        """All that have gathered, so a slow server gets fewer and larger batches."""
        if metrics := [run.unsent.popleft() for _ in range(len(run.unsent))]:
            self._send(run, metrics=metrics)

    def _send(self, run: _Run, **batch: Any) -> None:
        if run.id:
            self._client.log_batch(run.id, **batch)

    def _end(self, run: _Run, status: str) -> None:
        if run.id:
            self._client.set_terminated(run.id, status)
