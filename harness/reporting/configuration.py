"""A configuration is the trials of a run that differ only in their seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from harness.config import Experiment, Study
from harness.config.document import leaves
from harness.estimates import Estimate, Interval, Verdict
from harness.reporting.history import History
from harness.reporting.selection import RunResults, short_names
from harness.runs import task
from harness.runs.reader import StoredRun
from harness.runs.score import Score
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
    estimates: list[Estimate | None] = field(default_factory=list)
    """Each trial's value of what is ranked. One from training has an error of 0: that is its own
    luck, and shows in the seeds' spread."""
    standing: Score = field(default_factory=lambda: Score(None))
    is_judged: bool = False
    """Whether those values are from the final evaluation."""
    is_evaluated: bool = False
    """Whether they are from any evaluation, and so with `evaluation.args`."""
    in_order: list[TrialSummary] = field(default_factory=list)
    """The trials, best first."""
    versus_first: Verdict | None = None
    rank: int = 0
    iqm: float | None = None
    mean: float | None = None
    interval: Interval | None = None
    caveats: list[str] = field(default_factory=list)

    @cached_property
    def experiment(self) -> Experiment:
        return self.run.trial_at(self.study, self.trials[0].id).experiment

    @cached_property
    def task(self) -> dict[str, Any]:
        """What `task.describe` gave when the run started, which later edits cannot change."""
        is_searched = any(path.startswith(("env.source", "env.wrappers")) for path in self.params)
        return task.at_start(self.run.path, {} if is_searched else self.run.plan, self.experiment)

    @property
    def params(self) -> dict[str, Any]:
        return self.trials[0].params

    @property
    def environment_params(self) -> dict[str, Any]:
        """The searched settings that may change what a policy can score."""
        evaluated = self.experiment.evaluation.args if self.is_evaluated else {}
        pinned = tuple(f"{path}." for path, _ in leaves(evaluated, ("env", "args")))
        searched = (path for path in self.params if path.startswith(_ENVIRONMENT_SETTINGS))
        return {path: self.params[path] for path in searched if not f"{path}.".startswith(pinned)}

    @property
    def scores(self) -> list[float | None]:
        return [each.mean if each else None for each in self.estimates]

    @property
    def known_scores(self) -> list[float]:
        return [score for score in self.scores if score is not None]

    @property
    def is_complete(self) -> bool:
        has_ended = all(trial.is_complete for trial in self.trials)
        return has_ended and not self.on_earlier_task()

    @property
    def stages_left(self) -> int:
        """How many stages of its curriculum the slowest seed has not reached."""
        return max(t.curriculum_stages - 1 - t.curriculum_stage for t in self.trials)

    def irregularities(self) -> list[str]:
        """How its seeds fall short of a whole run on the last task."""
        found = []
        for trial in self.trials:
            if not trial.is_complete:
                state = "stopped early" if trial.stopped_early else trial.status
                found.append(f"seed {trial.seed} {state} at iteration {trial.iterations}")
            if trial.curriculum_stage + 1 < trial.curriculum_stages:
                found.append(f"seed {trial.seed} was scored in stage {trial.curriculum_stage}")
        earlier = self.on_earlier_task()
        return found + [f"seed {each.seed} was scored before the task changed" for each in earlier]

    def on_earlier_task(self) -> list[TrialSummary]:
        """The trials that were last scored before a resume changed the run's task."""
        latest = max(trial.task for trial in self.run.summary.trials)
        return [trial for trial in self.trials if trial.iterations and trial.task < latest]


def configurations_of(runs: Sequence[RunResults]) -> list[Configuration]:
    found = []
    for results, name in zip(runs, short_names([each.run for each in runs]), strict=True):
        run, study = results.run, results.study
        is_pbt = run.summary.is_population
        for trials in run.summary.configurations():
            parts = [name] if len(runs) > 1 else []
            parts += [trials[0].id] if is_pbt else []
            parts += [f"{path}={shown(value)}" for path, value in trials[0].params.items()]
            histories = [results.histories[trial.id] for trial in trials]
            label = " ".join(parts) or run.summary.name
            found.append(Configuration(run, study, results.settings, label, trials, histories))
    return found
