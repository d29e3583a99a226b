"""Groups trials into configurations, and ranks those by their seeds' final scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary

MIN_SEEDS_FOR_INTERVAL, MIN_SEEDS_TO_TRUST = 3, 5
RESAMPLES = 10_000
interquartile_mean = partial(stats.trim_mean, proportiontocut=0.25)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """The 95% percentile interval of the interquartile mean, over resampled seeds."""
    if len(scores) < MIN_SEEDS_FOR_INTERVAL:
        return None
    low, high = stats.bootstrap(
        (scores,),
        lambda sample, axis: interquartile_mean(sample, axis=axis),
        n_resamples=RESAMPLES,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def score_of(trial: TrialSummary) -> float | None:
    if trial.self_play:
        return trial.common_score
    return trial.return_mean if trial.score is None else trial.score


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


@dataclass
class Configuration:
    run: StoredRun
    label: str
    trials: list[TrialSummary]
    rank: int = 0
    iqm: float | None = None
    interval: tuple[float, float] | None = None
    caveats: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        has_ended = all(t.status == "finished" and not t.stopped_early for t in self.trials)
        return has_ended and not self.on_earlier_task()

    @property
    def stages_left(self) -> int:
        """How many stages of its curriculum the slowest seed has not reached."""
        return max(t.curriculum_stages - 1 - t.curriculum_stage for t in self.trials)

    def on_earlier_task(self) -> list[TrialSummary]:
        """The trials that were last scored before a resume changed the run's task."""
        latest = max(trial.task for trial in self.run.summary.trials)
        return [trial for trial in self.trials if trial.iterations and trial.task < latest]

    def to_json(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "label": self.label,
            "run": str(self.run.path),
            "params": self.trials[0].params,
            "iqm": self.iqm,
            "interval": self.interval,
            "seeds": [{"trial": t.id, "seed": t.seed, "score": score_of(t)} for t in self.trials],
            "caveats": self.caveats,
        }


def rank(runs: Sequence[StoredRun]) -> list[Configuration]:
    """Rank by IQM. Configurations with an unfinished seed come last, as they had less training.

    One that is still in an earlier stage of its curriculum was scored on an easier task.
    """
    found = []
    for run, name in zip(runs, _names(runs), strict=True):
        groups: dict[str, list[TrialSummary]] = {}
        is_pbt = (run.document().data.get("search") or {}).get("scheduler") == "pbt"
        for trial in run.summary.trials:
            groups.setdefault(trial.id if is_pbt else repr(trial.params), []).append(trial)
        for trials in groups.values():
            parts = [name] * (len(runs) > 1) + [trials[0].id] * is_pbt
            parts += [f"{path}={shown(value)}" for path, value in trials[0].params.items()]
            found.append(_scored(Configuration(run, " ".join(parts) or run.summary.name, trials)))
    found.sort(key=lambda c: (c.iqm is None, not c.is_complete, c.stages_left, -(c.iqm or 0)))
    for place, configuration in enumerate(found, 1):
        configuration.rank, best = place, found[0].interval
        if _opponents(configuration) != _opponents(found[0]):
            configuration.caveats.append("it was scored against other opponents than the first")
        elif place > 1 and best and configuration.interval and configuration.interval[1] >= best[0]:
            configuration.caveats.append("its interval overlaps the first's")
    return found


def _opponents(configuration: Configuration) -> object:
    """The code of self-play's fixed opponents, or None without self-play."""
    return configuration.run.plan.get("task", {}).get("self_play.opponents")


def _names(runs: Sequence[StoredRun]) -> list[str]:
    """The shortest names that tell the runs apart."""
    ways = [
        [r.summary.name for r in runs],
        [r.path.name for r in runs],
        [str(r.path) for r in runs],
    ]
    return next((names for names in ways if len(set(names)) == len(names)), ways[-1])


def _scored(configuration: Configuration) -> Configuration:
    trials, caveats = configuration.trials, configuration.caveats
    scores = [score for score in map(score_of, trials) if score is not None]
    if scores:
        configuration.iqm = float(interquartile_mean(scores))
        configuration.interval = bootstrap_interval(scores)
    if len(scores) < MIN_SEEDS_FOR_INTERVAL:
        caveats.append(
            f"{len(scores)} scored seed{'s' * (len(scores) != 1)}: too few for an interval"
        )
    elif len(scores) < MIN_SEEDS_TO_TRUST:
        caveats.append(f"only {len(scores)} seeds: the interval is too narrow")
    for trial in trials:
        if trial.stopped_early or trial.status != "finished":
            state = "stopped early" if trial.stopped_early else trial.status
            caveats.append(f"seed {trial.seed} {state} at iteration {trial.iterations}")
        if trial.curriculum_stage + 1 < trial.curriculum_stages:
            caveats.append(f"seed {trial.seed} was scored in stage {trial.curriculum_stage}")
    for trial in configuration.on_earlier_task():
        caveats.append(f"seed {trial.seed} was scored before the task changed")
    return configuration
