"""A configuration is the trials of a run that differ only in their seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from harness.config import Experiment, Study
from harness.reporting.history import History
from harness.reporting.seeds import Interval
from harness.reporting.selection import RunResults, short_names
from harness.runs import task
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary

_ENVIRONMENT_SETTINGS = (
    "env.args",
    "env.randomize",
    "env.wrappers",
    "env.source",
    "evaluation.args",
)


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


@dataclass
class Configuration:
    run: StoredRun
    study: Study
    settings: dict[str, Any]
    label: str
    trials: list[TrialSummary]
    histories: list[History]
    scores: list[float | None] = field(default_factory=list)
    """Each trial's final value of what is ranked."""
    rank: int = 0
    iqm: float | None = None
    interval: Interval | None = None
    caveats: list[str] = field(default_factory=list)

    @cached_property
    def experiment(self) -> Experiment:
        return self.run.trial_at(self.study, self.trials[0].id).experiment

    @cached_property
    def task(self) -> dict[str, Any]:
        """What `task.describe` gave when the run started, which later edits cannot change."""
        is_searched = any(path.startswith(("env.source", "env.wrappers")) for path in self.params)
        return (not is_searched and self.run.plan.get("task")) or task.describe(self.experiment)

    @property
    def params(self) -> dict[str, Any]:
        return self.trials[0].params

    @property
    def environment_params(self) -> dict[str, Any]:
        """The searched settings that may change what a policy can score."""
        return {k: v for k, v in self.params.items() if k.startswith(_ENVIRONMENT_SETTINGS)}

    @property
    def known_scores(self) -> list[float]:
        return [score for score in self.scores if score is not None]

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


def configurations_of(runs: Sequence[RunResults]) -> list[Configuration]:
    found = []
    for results, name in zip(runs, short_names([each.run for each in runs]), strict=True):
        run, study, groups = results.run, results.study, dict[str, list[TrialSummary]]()
        is_pbt = study.experiment.search.scheduler == "pbt"
        for trial in run.summary.trials:
            groups.setdefault(trial.id if is_pbt else repr(trial.params), []).append(trial)
        for trials in groups.values():
            parts = [name] * (len(runs) > 1) + [trials[0].id] * is_pbt
            parts += [f"{path}={shown(value)}" for path, value in trials[0].params.items()]
            histories = [results.histories[trial.id] for trial in trials]
            label = " ".join(parts) or run.summary.name
            found.append(Configuration(run, study, results.settings, label, trials, histories))
    return found
