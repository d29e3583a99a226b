"""The workers of `evaluate`, its grid and a tournament, which load the players for themselves."""

import logging
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

from harness import backends, usercode
from harness.config import variables
from harness.envs.arguments import EnvConfig
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError
from harness.inference.episodes import RAISED, play_briefly
from harness.inference.loading import LoadedPolicies
from harness.inference.workers.count import WORKERS_ON_A_GPU, WorkerCount, most_workers
from harness.inference.workers.scheduler import Clash, Workers, run_here
from harness.inference.workers.tasks import SeedQueue, Task
from harness.runs.reader import StoredRun

_COMPARED_STEPS = 20
_log = logging.getLogger(__name__)


class Failed(str):
    """In place of the result of a task that the others can do without: why it failed."""


@dataclass(frozen=True, eq=False)
class Setup:
    """An environment with its players. Each worker that plays in it opens it once."""

    open: Callable[..., AbstractContextManager[Any]]
    """It gets the `layout` and `worker` of `loading.playable`, and yields the environment's run or
    something that has the run as its `host`."""
    prefix: str = ""
    """Of its errors."""
    layout: EnvLayout | None = None
    """Known once a worker has probed the environment, which spares the others that."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Evaluators:
    """Use it in a process that has run no user code."""

    def __init__(self, run: StoredRun, trial: str | None, overrides: Sequence[str]) -> None:
        """That trial of the run gives the environment."""
        experiment = run.experiment_of(trial or "", None, overrides)
        with suppress(ConfigError):  # A worker reports it.
            variables.values_in(experiment.model_dump())  # Its secrets may be in a crash's output.
        backends.require_for_acting(experiment)
        self._frameworks = [experiment.framework] if experiment.has_custom_model else []
        self.can_fork, self._own = backends.can_fork(), _Worker(0, 0)
        self._workers = self._start(most_workers(run, experiment) if self.can_fork else 1)
        self.warnings: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()
        self._own.close()

    def prepare(
        self, setups: Sequence[Setup], describe: Callable[[Any], Any]
    ) -> list[tuple[Setup, Any]]:
        """Each setup with its layout, and what `describe` says of it once it is open."""
        tasks = [self.task(each, partial(_inspect, describe)) for each in setups]
        found: list[_Findings] = self.run(tasks[:1])
        count, most = self._workers.count, self._workers.count.most
        if found[0].reads_index:  # Every probe is worker 0, so their ports would clash.
            count.most = 1
        found += self.run(tasks[1:])
        is_on_gpu = any(each.layout.worlds and each.layout.worlds.is_on_gpu for each in found)
        count.most = min(most, WORKERS_ON_A_GPU) if is_on_gpu else most
        if any(each.follows_index for each in found):
            self._use_one_worker("The episodes may depend on worker_index or num_workers.")
        pairs = zip(setups, found, strict=True)
        return [(replace(setup, layout=own.layout), own.description) for setup, own in pairs]

    def task(
        self,
        setup: Setup,
        function: Callable[..., Any],
        seeds: Sequence[int] = (),
        *,
        rebuilds: bool = False,
        note: str = "",
    ) -> Task:
        """`function` gets the open setup, and with `seeds` a SeedQueue.

        Say if it `rebuilds` the environment for each chunk of seeds.
        """
        task = Task(setup.prefix, setup.id, _Worker.call, (setup, function), seeds)
        task = replace(task, may_die=False, note=note)
        chunks = self._workers.count.most if rebuilds else None
        return task.fitted(setup.layout, chunks) if setup.layout else task

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        if not self.can_fork:
            return [run_here(task, self._own) for task in tasks]
        workers, causes = self._workers, list[str]()
        try:
            workers.run(tasks)
        except Clash as error:
            causes.append(str(error))
        results = workers.results
        causes += [each for each in results.values() if isinstance(each, Failed)]
        if causes and workers.has_had_several:
            again = [t for t in tasks if t not in results or isinstance(results[t], Failed)]
            self._use_one_worker("The environment or a player has failed with several.")
            results |= zip(again, self._workers.run(again), strict=True)
            for cause in [each for each in causes if each not in results.values()][:1]:
                self.warnings.append(
                    "Episodes that failed in several processes were played again in one. "
                    f"--set resources.env_runners=1 starts with one. {cause}"
                )
        return [results[task] for task in tasks]

    def _start(self, most: int) -> Workers:
        import onnxruntime  # noqa: F401  The workers inherit it.

        count = WorkerCount(most, starts_with_one=True)
        return Workers(_Worker, count, frameworks=self._frameworks)

    def _use_one_worker(self, why: str) -> None:
        _log.info("Playing in one process. %s", why)
        self._workers.close()
        self._workers = self._start(1)


class _Findings(NamedTuple):
    layout: EnvLayout
    reads_index: bool
    follows_index: bool
    """Whether an episode depends on the `worker_index`, as when that is added to the seed."""
    description: Any


def _inspect(describe: Callable[[Any], Any], opened: Any) -> _Findings:
    host: LoadedPolicies = getattr(opened, "host", opened)
    last, reads_index = host.worker[1], EnvConfig.has_given_index
    places = {(0, 0), (1, last), (last, last)} if reads_index and last else ()
    follows_index = len({_checksum(replace(host, worker=each)) for each in places}) > 1
    return _Findings(host.layout, reads_index, follows_index, describe(opened))


@usercode.user_code_errors(RAISED)
def _checksum(host: LoadedPolicies) -> int:
    """Of the beginning of an episode of random play."""
    checksum = 0

    def watch(seen: dict[str, Any], _: object) -> None:
        nonlocal checksum
        for each in seen.values():
            checksum = zlib.crc32(each.observations.tobytes() + each.rewards.tobytes(), checksum)

    play_briefly(host.at_random(0), [0, 1], _COMPARED_STEPS, after=0, on_step=watch)
    return checksum


class _Worker:
    """The state of one worker process."""

    def __init__(self, index: int, last_index: int, *_: object) -> None:
        self._place, self._stack = (index, last_index), ExitStack()
        self._setup: str | None = None
        self._opened: Any = None

    def close(self) -> None:
        self._stack.close()

    def call(self, setup: Setup, function: Callable[..., Any], *queue: SeedQueue) -> Any:
        try:
            with self._stack as stack:  # An error must pass through the setup, which adds advice.
                if self._setup != setup.id:
                    stack.close()
                    opening = setup.open(layout=setup.layout, worker=self._place)
                    self._opened = stack.enter_context(opening)
                self._setup = None
                result = function(self._opened, *queue)
                self._setup, self._stack = setup.id, stack.pop_all()
        except ConfigError as error:
            raise type(error)(f"{setup.prefix}{error}") from error.__cause__
        return result
