"""Gets each batch from a trial's remote runners, which begin the next one while it is learned from.

A batch has a part for each runner, so a seed repeats. That holds until the runners have spent too
long waiting for a slow one. From then on, a runner with nothing to do is asked for another part,
and a part that comes late goes into a later batch. Nothing is dropped, as that would favour the
episodes that are quick to play.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import ray

from harness import activity, clock
from harness.envs.vector.episode_stats import Episode
from harness.errors import TrialError
from harness.plan.sampling import FRAGMENT_LENGTH
from harness.plan.trial import TrialSpec
from harness.runners import activity_channel
from harness.runners.local import Runners
from harness.runners.pool import DEATHS, RunnerPool, died
from harness.runners.worker import (
    Evaluation,
    PolicyWeights,
    RolloutResult,
    RolloutWorker,
    SamplingFault,
)
from harness.selfplay.opponents import FrozenWeights

IDLE_SECONDS, IDLE_SHARE = 0.5, 0.05
"""Runners wait for each other for so long, and for that share of the time besides."""
LATE_SECONDS = 30
"""A runner that the others have stood in for is reported once it has not answered for so long."""
_SHORTEST_WAIT, _LONGEST_WAIT = 0.02, 0.25
"""Between two looks for idle runners. Ray's own timeout would count time spent suspended."""


@dataclass(eq=False)
class _Request:
    index: int
    runner: Any
    steps: int
    future: Any
    failures: int
    """The count when it was made."""
    stagger: int
    """The most steps that a copy may skip besides."""
    result: RolloutResult | None = None


@dataclass(frozen=True)
class _StoredSnapshot:
    """A snapshot in Ray's object store. Requests carry only the reference."""

    reference: Any

    def __call__(self) -> FrozenWeights:
        frozen: FrozenWeights = ray.get(self.reference)
        return frozen


class RemoteRunners(Runners):
    def __init__(
        self, spec: TrialSpec, local_worker: RolloutWorker, start: Callable[[int], Any]
    ) -> None:
        """`start` makes the actor of the runner with that index, from 1 up."""
        super().__init__(spec, local_worker)
        plan = spec.plan
        self.pool = RunnerPool(plan.env_runners, start, self._end, self._count_fault)
        self._shares = Counter(plan.shares(spec.experiment.batch_size) if plan.env_runners else ())
        self._steps_ahead = int(plan.sample_ahead * min(self._shares, default=0))
        if self._steps_ahead > plan.envs_per_runner or plan.sampler == "rllib":
            self._steps_ahead -= self._steps_ahead % plan.envs_per_runner
        self._requests: list[_Request] = []
        """Those that are in no batch yet, the oldest first."""
        self._last_calls: dict[int, Any] = {}
        self._silent_since: dict[int, float] = {}
        """When each runner last answered, or was asked while it owed nothing."""
        self._snapshots: dict[str, _StoredSnapshot] = {}
        self._started, self._idle_seconds, self._may_overtake = clock.now(), 0.0, False
        self._has_overtaken, self._shares_evaluation = False, True
        self._lengths, self._stagger, self._uneven_batch = Counter[int](), 0, 1
        """Runners are expected to be uneven in the first batch, and as they stagger."""
        self._staggered: set[Any] = set()

    def evaluate(self, request: Evaluation, weights: PolicyWeights) -> list[Episode] | None:
        """Each runner plays some of the episodes, if a new copy can play beside training's."""
        layout = self.spec.layout
        free = sorted(self.pool.live.keys() - {each.index for each in self._unanswered()})
        is_free_to_copy = layout.follows_seed and not layout.has_series_in_process
        is_free_to_copy &= self._shares_evaluation and not self.spec.experiment.env.one_per_process
        count = min(len(free), request.episodes)
        if count < 2 or not is_free_to_copy:
            return super().evaluate(request, weights)
        stored = ray.put(replace(weights, matchmaking=None))
        parts, episodes = request.split(count), list[Episode]()
        ahead = [self._last_calls[index] for index in free if index in self._last_calls]
        for index, part in zip(free, parts, strict=False):
            self._last_calls[index] = self.pool.live[index].play_episodes.remote(part, stored)

        def progress() -> str:
            return f"evaluating: {len(episodes)} of {request.episodes} episodes have ended"

        with activity.doing(progress, is_optional=True):
            began = clock.now()
            while ray.wait(ahead, num_returns=len(ahead), timeout=_LONGEST_WAIT)[1]:
                self._enforce_timeout(began)
            for index, part in zip(free, parts, strict=False):
                if (played := self._played(index, part, weights)) is None:
                    return None
                episodes += played
            return episodes
        return None

    def drain_status(self) -> dict[str, Any]:
        status = super().drain_status()
        status["live_runners"] = len(self.pool.live)
        for index in sorted({each.index for each in self._unanswered()}):
            if (seconds := clock.now() - self._silent_since[index]) > LATE_SECONDS:
                line = self.spec.channel and activity_channel.line_of(self.spec.channel, index)
                status["warnings"].append(
                    f"Runner {index} has not answered for {seconds:.0f} s, and the others sample "
                    f"its share.{f' It is {line}.' if line else ''} "
                    "rllib.env_runners.sample_timeout_s sets a limit."
                )
        return status | ({"runners_overtake": True} if self._has_overtaken else {})

    def close(self) -> None:
        super().close()
        for future in [*self._last_calls.values(), *(each.future for each in self._unanswered())]:
            ray.cancel(future)
        self._last_calls, self._requests = {}, []
        self.pool.close()

    def _end(self, runner: Any) -> None:
        ray.kill(runner)

    def _sample_parts(self, weights: PolicyWeights) -> list[RolloutResult]:
        pool, began = self.pool, clock.now()
        stored = cache(partial(self._stored, weights))  # Only if a runner is asked.
        while True:
            pool.add_started()
            batch, lacking = self._finished_parts()
            if batch and not lacking:
                break
            if not (pool.live or self._unanswered()):
                steps = self.spec.experiment.batch_size - sum(each.steps for each in batch)
                self._failures = max(self._failures, pool.failures)
                return [*self._take(batch), self._sample_locally(steps, weights)]
            unasked = self._shares - Counter(each.steps for each in self._requests)
            for steps in unasked.elements() if pool.live else ():
                self._ask(self._least_busy(), steps, stored())
            for index in self._idle() if self._may_overtake else ():
                self._ask(index, max(lacking, key=lacking.__getitem__), stored())
            self._wait(lacking.total(), began)
        self._has_overtaken |= self._may_overtake
        parts = self._take(batch)
        self._look_for_lockstep(parts)
        return parts

    def _finished_parts(self) -> tuple[list[_Request], Counter[int]]:
        """The oldest that fit into a batch, and the sizes of those that it still lacks."""
        batch, lacking = [], self._shares.copy()
        for request in self._requests:
            if request.result and lacking[request.steps]:
                lacking[request.steps] -= 1
                batch.append(request)
        return batch, +lacking

    def _take(self, batch: list[_Request]) -> list[RolloutResult]:
        self._requests = [each for each in self._requests if each not in batch]
        return [each.result for each in batch if each.result]

    def _unanswered(self) -> list[_Request]:
        return [each for each in self._requests if not each.result]

    def _least_busy(self) -> int:
        owed = Counter(each.index for each in self._unanswered())
        return min(self.pool.live, key=lambda index: (owed[index], index))

    def _idle(self) -> list[int]:
        free = self.pool.live.keys() - {each.index for each in self._unanswered()}
        calls = [self._last_calls[index] for index in free if index in self._last_calls]
        _, running = ray.wait(calls, num_returns=len(calls), timeout=0)
        return [index for index in sorted(free) if self._last_calls.get(index) not in running]

    def _stored(self, weights: PolicyWeights) -> Any:
        if matchmaking := weights.matchmaking:
            self._snapshots = {
                name: self._snapshots.get(name) or _StoredSnapshot(ray.put(fetch()))
                for name, fetch in matchmaking.pool.items()
            }
            weights = replace(weights, matchmaking=replace(matchmaking, pool=self._snapshots))
        return ray.put(replace(weights, stagger=self._stagger))

    def _ask(self, index: int, steps: int, weights: Any) -> None:
        runner, failures = self.pool.live[index], self.pool.failures
        if all(each.index != index for each in self._unanswered()):
            self._silent_since[index] = clock.now()
        future = runner.sample_rollouts.remote(steps, weights, failures, self._is_last_batch())
        stagger = 0 if runner in self._staggered else self._stagger
        self._requests.append(_Request(index, runner, steps, future, failures, stagger))
        if self._steps_ahead and not (self._is_final or self._is_last_batch()):
            future = runner.sample_ahead.remote(self._steps_ahead)
        self._last_calls[index] = future

    def _wait(self, parts: int, began: float) -> None:
        """Until so many more have come, or it is time to look for idle runners."""
        waiting, since = {each.future: each for each in self._unanswered()}, clock.now()
        timeout = min(_LONGEST_WAIT, max(_SHORTEST_WAIT, (since - began) / 8))
        with activity.doing(lambda: f"waiting for runner {next(iter(waiting.values())).index}"):
            ready, _ = ray.wait(
                list(waiting), num_returns=min(parts, len(waiting)), timeout=timeout
            )
        for future in ready:
            self._receive(waiting[future])
        if len(ready) < parts:
            self._count_idle_time(clock.now() - since)
        for request in self._unanswered():
            self._enforce_timeout(self._silent_since[request.index], request.stagger)

    def _receive(self, request: _Request) -> None:
        self._silent_since[request.index] = clock.now()
        try:
            request.result = ray.get(request.future)
            if request.stagger:
                self._staggered.add(request.runner)
            return self.pool.note_answer(request.index, request.runner, request.failures)
        except ray.exceptions.RayTaskError as error:
            cause, is_usable = _fault_in(error), self.spec.plan.sampler == "columnar"
        except DEATHS as error:
            cause, is_usable = died(request.runner, error), False
        self._requests.remove(request)
        return self.pool.note_failure(request.index, request.runner, cause, is_usable=is_usable)

    def _count_idle_time(self, seconds: float) -> None:
        plan = self.spec.plan
        if self._may_overtake or not plan.sample_ahead or plan.finish_episodes_every:
            return
        if self._batches != self._uneven_batch and self._batches > 1:
            self._idle_seconds += seconds * len(self._idle()) / plan.env_runners
            allowed = IDLE_SECONDS + IDLE_SHARE * (clock.now() - self._started)
            self._may_overtake = self._idle_seconds > allowed

    def _enforce_timeout(self, since: float, stagger: int = 0) -> None:
        limit = self.spec.experiment.rllib.env_runners.sample_timeout_s
        if limit and clock.now() - since > limit * (1 + stagger / self._fragment):
            raise TrialError(
                f"A runner took over {limit:g} s, the limit in rllib.env_runners.sample_timeout_s."
            )

    @property
    def _fragment(self) -> float:
        return self.spec.experiment.batch_size / self.spec.copies

    def _look_for_lockstep(self, parts: list[RolloutResult]) -> None:
        """Copies whose episodes are equally long stay in step, so that a batch of short fragments
        shows only one phase of an episode. The first episodes to end say how long that is."""
        spec = self.spec
        if (
            self._stagger
            or self._lengths.total() >= spec.copies
            or self._fragment >= FRAGMENT_LENGTH
            or spec.experiment.rllib.env_runners.batch_mode == "complete_episodes"
        ):
            return
        self._lengths.update(each.length for part in parts for each in part.episode_stats.episodes)
        for length, count in self._lengths.most_common(1):
            is_lockstep = count >= max(2, math.ceil(spec.copies / 2))
            if is_lockstep and length > 4 * self._fragment and not spec.plan.finish_episodes_every:
                self._stagger, self._uneven_batch = length, self._batches + 1

    def _played(self, index: int, part: Evaluation, weights: PolicyWeights) -> list[Episode] | None:
        """What that runner was to play is played here if it fails."""
        try:
            while not ray.wait([self._last_calls[index]], timeout=_LONGEST_WAIT)[0]:
                pass  # A stop can interrupt only between two waits.
            episodes: list[Episode] = ray.get(self._last_calls[index])
            return episodes
        except ray.exceptions.RayTaskError as error:
            # It may have no second licence, or no port or data for a second worker_index.
            cause, is_first = _fault_in(error), self._shares_evaluation
            self._shares_evaluation = False
            if is_first:
                self._count_fault(f"{cause}\nFrom now on, the learner's process evaluates.")
        except DEATHS as error:
            runner = self.pool.live[index]
            self.pool.note_failure(index, runner, died(runner, error), is_usable=False)
        return super().evaluate(part, weights)


def _fault_in(error: Any) -> str:
    """Raises TrialError if a new copy of the environment would not help."""
    if not isinstance(error.cause, SamplingFault):
        raise TrialError(str(error.cause)) from None
    return str(error.cause)
