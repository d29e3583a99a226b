"""Sends the results to MLflow and Weights & Biases, from a thread, so that no trial waits."""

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

from ray.tune.logger import LoggerCallback
from ray.tune.utils import flatten_dict

from harness import redaction
from harness.checks import tracking
from harness.config import Experiment
from harness.runs.directory import RunDirectory
from harness.training.tune.searcher import NotPickled

SECONDS_BEFORE_NOTICE = 10
UPLOAD_SECONDS = 120
_MAX_NAME = 240
_REFUSED = re.compile(r"[^\w/. -]|^[./]|/$|(?<=/)(?=\.*(/|$))[./]")
"""What MLflow refuses in a name: other signs than these, and whatever would change it as a path."""


def trackers(experiment: Experiment, run: RunDirectory, say: Callable[[str], None]) -> list[Any]:
    services = {"mlflow": _Mlflow, "wandb": _Wandb}
    wanted = (name for name in services if getattr(experiment.tracking, name))
    return [Tracker(services[name](experiment, run), name, say) for name in wanted]


@dataclass
class _Run:
    """One start of a trial."""

    trial: Any
    handle: Any = None
    """The service's own run, once it has made one."""
    unsent: deque[tuple[float, dict[str, Any]]] = field(default_factory=deque)
    """Flat results, each with the time at which it came."""


class Tracker(NotPickled, LoggerCallback):
    """Turns a service's errors into one warning. Tune would end the run at the first."""

    def __init__(self, service: Any, name: str, say: Callable[[str], None]) -> None:
        self._service, self._name, self._say = service, name, say
        self._runs: dict[Any, _Run] = {}
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._error: Exception | None = None
        self._has_warned = False

    def setup(self, *arguments: Any, **info: Any) -> None:
        self._thread.start()

    def log_trial_start(self, trial: Any) -> None:
        if trial not in self._runs:  # PBT starts a trial again.
            self._runs[trial] = _Run(trial)
            self._tasks.put(partial(self._service.start, self._runs[trial]))

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        self._runs[trial].unsent.append((time.time(), flatten_dict(result)))
        self._tasks.put(partial(self._send, self._runs[trial]))
        self._warn_of_an_error()

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if run := self._runs.pop(trial, None):
            self._tasks.put(lambda: run.handle and self._service.end(run, failed))

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        for trial in list(self._runs):  # The run was stopped before their end.
            self.log_trial_end(trial, failed=True)
        self._tasks.put(self._service.close)
        self._tasks.put(None)
        self._thread.join(SECONDS_BEFORE_NOTICE)
        if self._thread.is_alive():
            self._say(f"Waiting for tracking.{self._name} to take the last results.")
        while self._thread.is_alive():
            left = self._tasks.qsize()
            self._thread.join(UPLOAD_SECONDS)
            if self._thread.is_alive() and (self._error or self._tasks.qsize() == left):
                self._error = self._error or TimeoutError(f"no answer in {UPLOAD_SECONDS} s")
                break
        self._warn_of_an_error()

    def _send(self, run: _Run) -> None:
        """Send all that have gathered, so that a slow server gets fewer and larger batches."""
        results = [run.unsent.popleft() for _ in range(len(run.unsent))]
        if results and run.handle:
            self._service.send(run, results)

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                self._error = self._error or error

    def _warn_of_an_error(self) -> None:
        if self._error and not self._has_warned:
            self._has_warned, cause = True, redaction.blanked(str(self._error))[:400]
            self._say(f"Warning: tracking.{self._name} failed, and will lack results: {cause}")


class _Mlflow:
    def __init__(self, experiment: Experiment, folder: RunDirectory) -> None:
        settings = experiment.tracking.mlflow
        assert settings
        self._uri = tracking.mlflow_uri(settings) or f"sqlite:///{folder.path}/mlflow.db"
        self._experiment, self._folder = settings.experiment or experiment.name, folder.path.name
        # MLflow refuses a parameter that changes, so PBT's are sent at the trial's end.
        self._has_fixed_params = experiment.search.scheduler != "pbt"
        self._names: dict[str, str] = {}
        """Our name for each of MLflow's."""

    def start(self, run: _Run) -> None:
        found = self._client.get_experiment_by_name(self._experiment)
        number = found.experiment_id if found else self._client.create_experiment(self._experiment)
        tags = {"run": self._folder, "trial_name": str(run.trial)}
        run.handle = self._client.create_run(number, tags=tags, run_name=str(run.trial)).info.run_id
        if self._has_fixed_params:
            self._send_params(run)

    def send(self, run: _Run, results: list[tuple[float, dict[str, Any]]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(self._name_for(name), float(value), int(1000 * at), result["timesteps_total"])
            for at, result in results
            for name, value in result.items()
            if isinstance(value, int | float)
        ]
        self._client.log_batch(run.handle, metrics)

    def end(self, run: _Run, failed: bool) -> None:
        if not self._has_fixed_params:
            self._send_params(run)
        self._client.set_terminated(run.handle, "FAILED" if failed else "FINISHED")

    def close(self) -> None:
        pass

    @cached_property
    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(self._uri)

    def _send_params(self, run: _Run) -> None:
        from mlflow.entities import Param

        config = flatten_dict(run.trial.config)
        params = [Param(self._name_for(name), str(value)) for name, value in config.items()]
        self._client.log_batch(run.handle, params=params)

    def _name_for(self, ours: str) -> str:
        """A name that MLflow takes, and no other has. `delay (ms)` becomes `delay _ms_`."""
        name = _REFUSED.sub("_", ours[:_MAX_NAME])
        if self._names.setdefault(name, ours) == ours:
            return name
        return f"{name}_{zlib.crc32(ours.encode(errors='replace')):08x}"


class _Wandb:
    def __init__(self, experiment: Experiment, folder: RunDirectory) -> None:
        settings = experiment.tracking.wandb
        assert settings
        self._options: dict[str, Any] = {
            "project": settings.project or experiment.name,
            "group": folder.path.name,
            "entity": settings.entity,
            "mode": tracking.wandb_mode(settings),
            "dir": str(folder.path),
            "reinit": "create_new",
            # The command line, the output and the working tree may hold secrets.
            "settings": {"console": "off", "x_disable_meta": True, "disable_git": True},
        }

    def start(self, run: _Run) -> None:
        import wandb

        trial = run.trial
        run.handle = wandb.init(
            id=trial.trial_id, name=str(trial), config=trial.config, **self._options
        )

    def send(self, run: _Run, results: list[tuple[float, dict[str, Any]]]) -> None:
        run.handle.config.update(run.trial.config, allow_val_change=True)  # PBT changes it.
        for _, result in results:
            numbers = {k: v for k, v in result.items() if isinstance(v, int | float)}
            run.handle.log(numbers, step=result["training_iteration"])

    def end(self, run: _Run, failed: bool) -> None:
        run.handle.finish(exit_code=int(failed))

    def close(self) -> None:
        """End W&B's own process. The next experiment may have other settings."""
        import wandb

        wandb.teardown()
