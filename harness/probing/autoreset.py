"""Finds out by stepping when a batched environment begins a world's next episode.

Under `same_step`, the step after an episode's end is like the first step after `reset()`. Under
`next_step` it is like `reset()` itself: it pays nothing, and is no part of an episode's length.
"""

import time
from collections import Counter

import numpy as np

from harness.config import Experiment
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.batched.arrays import leaves, on_host
from harness.envs.batched.methods import is_gymnasiums_own
from harness.envs.batched.worlds import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    WRITE_AUTORESET,
    ByAgent,
    WorldsStep,
)
from harness.seeding import seeded_globally

SAMPLES = 32
"""How many episodes' beginnings and ends are enough."""
FEW = 8
BRIEFLY, PATIENTLY = (2000, 0.5), (20_000, 15.0)
"""The most steps and seconds, for an environment that declares a mode and for one that does not."""
_MAX_COLUMNS = 1024


def find_autoreset(experiment: Experiment, adapter: OneWorldAdapter, refusals: list[str]) -> str:
    """The mode, or `auto` if it is only declared. Adds to `refusals` what cannot be trained on."""
    worlds, written = adapter.worlds, experiment.env.autoreset
    claimed, is_known = worlds.declared_mode, is_gymnasiums_own(worlds.env)
    if worlds.uses_reset_at or (is_known and written == "auto" and not worlds.reads_state):
        return worlds.mode
    claimed = claimed if written == "auto" else written
    with seeded_globally(0):
        seen = _Watch(adapter, is_passive=claimed != DISABLED)
        seen.play(*(BRIEFLY if claimed else PATIENTLY))
    mode, problem = (worlds.declared_mode, None) if is_known else _judged(seen, claimed, written)
    if mode and written not in ("auto", mode):
        problem = f"env.autoreset is {written}, but the environment does {mode}. Write that."
    if (mode or claimed) == SAME_STEP:
        problem = problem or seen.missing_finals
    if problem:
        refusals.append(problem)
    worlds.mode = mode or claimed or NEXT_STEP
    return mode or written


def _judged(seen: "_Watch", claimed: str | None, written: str) -> tuple[str | None, str | None]:
    """The mode if it is clear, and a problem if there is one."""
    if seen.has_reset_itself:
        return SAME_STEP, None
    if claimed == DISABLED:
        return DISABLED, _RESETS_ALL if seen.restarts_other_worlds else None
    if seen.never_restarts:
        return None, f"A world whose episode has ended does not begin another. {WRITE_AUTORESET}"
    if len(possible := {NEXT_STEP, SAME_STEP} - seen.ruled_out()) == 1:
        return possible.pop(), None
    if written != "auto":
        return None, None
    if seen.counts["paid after"] and claimed == NEXT_STEP:
        return None, (
            "The environment declares that the step after an episode's end is a reset, but it "
            f"pays rewards in that step. {WRITE_AUTORESET}"
        )
    if len(seen.rewards_after) > 1:  # A wrapper may pay for a reset too, but always the same.
        return SAME_STEP, None
    if claimed:
        return None, None
    return None, (
        "The batched environment declares no autoreset_mode, and stepping it does not show when a "
        f"world begins its next episode. {WRITE_AUTORESET}"
    )


_RESETS_ALL = (
    "reset(options={'reset_mask': ...}) has reset worlds that the mask does not name, which cuts "
    "their episodes short. Reset only the marked worlds."
)


class _Watch:
    """Plays all worlds at random. If it is passive, it resets none whose episode has ended."""

    def __init__(self, adapter: OneWorldAdapter, *, is_passive: bool) -> None:
        self._adapter, self._worlds = adapter, adapter.worlds
        self._worlds.mode = NEXT_STEP if is_passive else DISABLED
        self.counts = Counter[str]()
        """Worlds' steps by their place (`start`, `first`, `end`, `after`), and what they showed."""
        self.rewards_after = set[float]()
        """The first agent's, in the steps that follow an episode's end."""
        self.missing_finals: str | None = None
        self._gaps = Counter[int]()
        """How many more steps lay between two ends of a world than before its first end."""
        self._has_failed = self.restarts_other_worlds = False

    @property
    def has_reset_itself(self) -> bool:
        """Whether an info's final observation has differed from the one that was returned."""
        return self._worlds.mode == SAME_STEP

    @property
    def never_restarts(self) -> bool:
        is_stuck = self._share("ended", "after") == 1 and self._share("ended", "first") < 0.5
        has_stopped = not self._gaps and self.counts["late"] >= self._worlds.count
        is_no_luck = self._worlds.count >= 4 or len(self.ruled_out()) == 2
        return self._has_failed or is_stuck or (has_stopped and is_no_luck)

    def play(self, steps: int, seconds: float) -> None:
        self._see_beginnings(time.monotonic() + seconds)
        self._adapter.reset(0)
        deadline, count = time.monotonic() + seconds, self._worlds.count
        had_ended, (lengths, last_ends) = np.zeros(count, bool), np.zeros((2, count), int)
        for number in range(1, steps + 1):
            try:
                step = self._adapter.step_all()
            except Exception:
                if not had_ended.any() or self._worlds.mode != NEXT_STEP:
                    raise
                self._has_failed = True
                return
            ended = self._count("after", step, had_ended)
            self.rewards_after.update(
                on_host(next(iter(step.rewards.values())))[had_ended].tolist()
            )
            self._count("end", step, ended)
            if ended.any():
                self.missing_finals = self.missing_finals or self._worlds.missing_finals(step)
                self._see_restart(step, ended)
            self._gaps.update((number - last_ends - lengths)[ended & (lengths > 0)].tolist())
            lengths[ended & (lengths == 0)], last_ends[ended], had_ended = number, number, ended
            self.counts["late"] = int(((lengths > 0) & (number > 10 * lengths)).sum())
            is_enough = self.counts["after"] >= SAMPLES and self._gaps.total() >= FEW
            if is_enough or time.monotonic() > deadline:
                return

    def ruled_out(self) -> set[str]:
        counts, modes = self.counts, set()
        if self._gaps.total() >= FEW and set(self._gaps) in ({0}, {1}):
            return {SAME_STEP if self._gaps[1] else NEXT_STEP}
        if counts["ended after"]:
            modes.add(NEXT_STEP)
        unpaid = (1 - self._share("paid", "first")) ** min(counts["after"], counts["first"])
        if not counts["paid after"] and unpaid < 1e-4:
            modes.add(SAME_STEP)
        if counts["after"] >= min(FEW, self._worlds.count) and self._share("fresh", "start") > 0.8:
            end, after, first = (self._share("fresh", each) for each in ("end", "after", "first"))
            if end < 0.3 or (after > 0.8 and first < 0.3):
                modes.add(SAME_STEP)
            if after < 0.3:
                modes.add(NEXT_STEP)
        return modes

    def _see_beginnings(self, deadline: float) -> None:
        """Half of the resets give the range of first observations, and the others test it."""
        starts, everyone = list[np.ndarray](), np.ones(self._worlds.count, bool)
        while not starts or (len(starts) * len(everyone) < SAMPLES and time.monotonic() < deadline):
            self._adapter.reset(len(starts) + 1)
            starts.append(_table(self._adapter.last.observations))
        low, high = np.min(starts, axis=(0, 1)), np.max(starts, axis=(0, 1))
        self._low, self._high = low - (high - low) / 2, high + (high - low) / 2
        for seed in range(len(starts)):
            self._adapter.reset(len(starts) + 1 + seed)
            self.counts["start"] += len(everyone)
            self.counts["fresh start"] += int(self._is_fresh(self._adapter.last.observations).sum())
            self._count("first", self._adapter.step_all(), everyone)

    def _see_restart(self, step: WorldsStep, ended: np.ndarray) -> None:
        if self._worlds.mode == DISABLED:
            were_under_way = ~ended & ~self._is_fresh(step.last_observations)
            self.counts["other"] += int(were_under_way.sum())
            self.counts["fresh other"] += int(
                self._is_fresh(step.observations)[were_under_way].sum()
            )
            self.restarts_other_worlds = self._share("fresh", "other") > 0.8

    def _count(self, place: str, step: WorldsStep, worlds: np.ndarray) -> np.ndarray:
        """Returns which of all worlds the step has ended."""
        ended: np.ndarray = on_host(step.terminated | step.truncated)
        if worlds.any():
            paid = np.any(list(on_host(step.rewards).values()), axis=0)
            flags = {"ended": ended, "paid": paid, "fresh": self._is_fresh(step.observations)}
            self.counts[place] += int(worlds.sum())
            self.counts.update({f"{k} {place}": int(v[worlds].sum()) for k, v in flags.items()})
        return ended

    def _share(self, flag: str, place: str) -> float:
        return self.counts[f"{flag} {place}"] / max(1, self.counts[place])

    def _is_fresh(self, observations: ByAgent) -> np.ndarray:
        """Which worlds' observations could be those of a reset."""
        table = _table(observations)
        return np.asarray(((self._low <= table) & (table <= self._high)).all(axis=1))


def _table(observations: ByAgent) -> np.ndarray:
    """A row of numbers for each world."""
    parts = [each.reshape(len(each), -1) for each in leaves(on_host(observations))]
    return np.hstack([each[:, :: each.shape[1] // _MAX_COLUMNS + 1] for each in parts], dtype=float)
