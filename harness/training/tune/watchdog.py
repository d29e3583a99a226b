"""Says what a run is waiting for, and knows when the wait cannot end."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from harness import clock
from harness.hardware import Node
from harness.plan import TrialPlan
from harness.training.tune.recorder import RunRecorder

QUIET_SECONDS = 60
"""Between two words about the same wait."""
GRACE_SECONDS = 20
"""For which a trial may fit nowhere: a node may be restarting."""
LONG_ITERATION = 10
"""Seconds from which an iteration shows its progress."""
SHORTEST_STALL, STALL_FACTOR = 30, 5

Nodes = Callable[[], Sequence[Node]]


class Watchdog:
    def __init__(
        self,
        recorder: RunRecorder,
        nodes: Nodes,
        autoscaler_capacity: Nodes,
        listening: str | None,
        activity: Callable[[str], str] = lambda _: "",
    ) -> None:
        """`autoscaler_capacity` gives the nodes that an autoscaler may have, `listening` a
        server's URL, and `activity` what a trial is doing."""
        self._activity = activity
        self._recorder, self._nodes, self._autoscaler_capacity, self._listening = (
            recorder,
            nodes,
            autoscaler_capacity,
            listening,
        )
        self._news: dict[str, float] = {}
        self._paces: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=20))
        self._next_word: dict[str, float] = {}
        self._unplaceable_since: float | None = None

    def heartbeat(self, name: str, seconds: float | None = None, now: float | None = None) -> None:
        """A trial has started, or has ended an iteration that took so long."""
        self._news[name] = clock.now() if now is None else now
        self._next_word.pop(name, None)
        self._next_word.pop("", None)
        if seconds is not None:
            self._paces[name].append(seconds)

    def timing(self, name: str) -> tuple[float, float | None]:
        """When a trial's iteration began, and how long its slowest recent one took."""
        return self._news[name], max(self._paces[name], default=None)

    def check(
        self, running: Sequence[str], pending: Mapping[str, TrialPlan], now: float | None = None
    ) -> str | None:
        """Why the run must end, if it must."""
        now = clock.now() if now is None else now
        for name in running:
            self._look_at_running(name, now)
        if running or not pending:
            self._unplaceable_since = None  # Any pending trial is queued behind our own.
            return None
        nodes = self._nodes()
        name, plan = next(
            ((n, p) for n, p in pending.items() if p.fits(nodes)), min(pending.items())
        )
        needs = (
            f"{name} needs {plan.learner_cpus} CPUs and {plan.gpus:g} GPUs on one node, and "
            f"{plan.env_runners} more CPUs anywhere"
        )
        if plan.fits(nodes) or plan.fits(self._autoscaler_capacity()):
            self._unplaceable_since = None
            if now >= self._next_word.setdefault("", now + GRACE_SECONDS):
                self._next_word[""] = now + QUIET_SECONDS
                cause = "Ray to free or start them" if plan.fits(nodes) else "the cluster to grow"
                self._recorder.listener.on_message(f"{needs}. Waiting for {cause}.")
            return None
        if self._unplaceable_since is None:
            self._unplaceable_since = now
        if now - self._unplaceable_since < GRACE_SECONDS:
            return None
        has = "; ".join(f"{n.name} with {n.cores} CPUs and {n.cards} GPUs" for n in nodes)
        return f"{needs}, and can never be placed. Ray has: {has}."

    def _look_at_running(self, name: str, now: float) -> None:
        silence, paces = now - self._news.get(name, now), self._paces[name]
        limit = max(SHORTEST_STALL, STALL_FACTOR * median(paces)) if paces else QUIET_SECONDS
        if self._listening:
            limit = SHORTEST_STALL
        doing = self._activity(name) if silence >= LONG_ITERATION and not self._listening else ""
        if doing:
            self._recorder.listener.working(self._recorder.entries[name], doing)
            doing = f" It is {doing}."
        if silence < limit or now < self._next_word.get(name, now):
            return
        is_first_word, self._next_word[name] = name not in self._next_word, now + QUIET_SECONDS
        iteration = f"iteration {self._recorder.entries[name].iterations + 1} of {name}"
        if self._listening:
            self._recorder.listener.on_message(
                f"Waiting for clients at {self._listening}: they have not filled the batch of "
                f"{iteration} in {silence:.0f} s."
            )
        elif paces and is_first_word:
            self._recorder.warn(
                name,
                f"Stalled: {iteration} has taken {silence:.0f} s, and the others about "
                f"{median(paces):.1f} s.{doing}"
                + " rllib.env_runners.sample_timeout_s sets a limit."
                * ("evaluating" not in doing),
            )
        else:
            self._recorder.listener.on_message(
                f"Waiting for {iteration}: no news for {silence:.0f} s.{doing}"
            )
