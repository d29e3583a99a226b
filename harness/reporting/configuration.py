"""Opens runs, and splits each into configurations: the trials that differ only in their seeds."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from harness import usercode
from harness.config import Experiment, variables
from harness.config.document import leaves, native_path
from harness.envs.schedule import merged
from harness.errors import ConfigError
from harness.estimates import Estimate, Interval, Verdict
from harness.reporting.history import History
from harness.reporting.listing import find_runs
from harness.reporting.playback import Playback
from harness.runs import task as tasks
from harness.runs.final import Final
from harness.runs.reader import Location, StoredRun
from harness.runs.s3.mirror import is_address
from harness.runs.score import Score
from harness.runs.summary import TrialSummary
from harness.runs.trial_directory import RESULTS
from harness.wording import as_text, in_label

_HASH = "hash of "
_OF_ENVIRONMENT = ("env.args", "env.randomize", "env.wrappers", "env.source", "evaluation.args")


class RunResults:
    def __init__(self, location: Location, earlier: "RunResults | None" = None) -> None:
        """With an `earlier` reading of the run, only the results since then are read."""
        self.run = run = StoredRun.open(location)
        self.study = run.study()  # This checks the summary against the settings.
        self.histories: dict[str, History] = {}
        for name in (trial.id for trial in run.summary.trials):
            if history := earlier and earlier.histories.get(name):
                history.update()
            self.histories[name] = history or History(run.directory.trial(name))
        self.settings = dict(leaves(run.document().data))
        self.warnings = run.warnings + [
            f"{each.trial.path / RESULTS} has lines that cannot be read: {each.unreadable_lines}."
            for each in self.histories.values()
            if each.unreadable_lines
        ]


def open_runs(locations: Sequence[Location]) -> tuple[list[RunResults], list[str]]:
    """The runs, and warnings. A damaged run is an error, unless it was found in a folder."""
    runs, left_out = [], list[str]()
    for location in locations:
        if not (inside := runs_inside(location, left_out)):
            runs.append(RunResults(location))
        for path in inside:
            try:
                runs.append(RunResults(path))
            except ConfigError as error:
                left_out.append(f"{path} is left out. {error}")
    if not runs:
        raise ConfigError("\n".join(["There is no run to read.", *left_out]))
    runs = list({each.run.path: each for each in runs}.values())
    return runs, left_out + [text for each in runs for text in each.warnings]


def runs_inside(location: Location, warnings: list[str] | None = None) -> list[Path]:
    """The runs below a folder that is not a run itself."""
    folder = None if is_address(location) else native_path(os.fspath(location))
    return [each for each in find_runs(folder, warnings) if each != folder] if folder else []


def folder_names(runs: Sequence[RunResults]) -> list[str]:
    """The names of the runs' folders, with as much of their paths as tells them apart."""
    paths = [each.run.path for each in runs]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    top = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(top)) for path in paths]


@dataclass
class Configuration:
    """`ranking.rank` fills in the fields that have defaults."""

    results: RunResults
    run: StoredRun
    label: str
    trials: list[TrialSummary]
    histories: list[History]
    estimates: list[Estimate | None] = field(default_factory=list)
    """Each trial's value of what is ranked. A value from training has an error of 0, as the seeds'
    spread already includes its noise."""
    is_judged: bool = False
    """Whether those values are from the final evaluation."""
    is_evaluated: bool = False
    """Whether they are from any evaluation, and so with `evaluation.args`."""
    standings: list[Score] = field(default_factory=list)
    """What orders each trial among the others."""
    rank: int = 0
    versus_first: Verdict | None = None
    iqm: float | None = None
    mean: float | None = None
    interval: Interval | None = None
    caveats: list[str] = field(default_factory=list)

    @cached_property
    def experiment(self) -> Experiment:
        return self.run.trial_at(self.results.study, self.trials[0].id).experiment

    @property
    def params(self) -> dict[str, Any]:
        return self.trials[0].params

    @property
    def finals(self) -> list[Final]:
        return [trial.final for trial in self.trials if trial.final]

    @property
    def scores(self) -> list[float | None]:
        return [each.mean if each else None for each in self.estimates]

    @property
    def known_scores(self) -> list[float]:
        return [each.mean for each in self.estimates if each]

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

    def stored_playback(self) -> Playback | None:
        """The run's playback, unless it is of another configuration or an earlier iteration."""
        found, current = Playback.read(self.run.path), [(t.id, t.iterations) for t in self.trials]
        return found if found and (found.trial, found.trial_iterations) in current else None

    @property
    def environment_params(self) -> dict[str, Any]:
        """The searched settings that may change what a policy can score."""
        evaluated = self.experiment.evaluation.args if self.is_evaluated else {}
        pinned = tuple(f"{path}." for path, _ in leaves(evaluated, ("env", "args")))
        searched = (path for path in self.params if path.startswith(_OF_ENVIRONMENT))
        return {path: self.params[path] for path in searched if not f"{path}.".startswith(pinned)}

    def environment(self) -> dict[str, Any]:
        """The settings that decide what a policy can score, keyed by their paths.

        Arguments that the run searches are left out: its user asked for that comparison.
        """
        experiment, run = self.experiment, self.run
        is_searched = any(path.startswith(("env.source", "env.wrappers")) for path in self.params)
        task = tasks.at_start(run.path, {} if is_searched else run.plan, experiment)
        # A curriculum is judged by its last stage.
        layers = [experiment.env.args]
        layers += [experiment.curriculum.stages[-1].args] if experiment.curriculum else []
        layers += [experiment.evaluation.args] if self.is_evaluated else []
        found = dict(leaves(variables.comparable(merged(*layers)), ("env", "args")))
        # The task has the number that a variable stood for.
        found |= {k: task[k] for k, v in found.items() if k in task and str(v).startswith("${")}
        found |= {k: v for k, v in task.items() if k.startswith("env.randomize.")}
        searched = tuple(f"{path}." for path in self.environment_params)
        found = {k: v for k, v in found.items() if not f"{k}.".startswith(searched)}
        found = {k: portable(v, run.path) for k, v in found.items() if v != {}}
        found.pop("env.args.render_mode", None)
        opponents = sorted(
            f"{task.get(f'policies.{name}.fixed') or 'frozen'} as {as_text(block.agents)}"
            for name, block in experiment.blocks.items()
            if not block.learns
        )
        if (hashes := run.plan.get("fingerprints")) is None:
            hashes = tasks.fingerprints(experiment, run.path)
        found |= {_HASH + k: v for k, v in hashes.items() if not f"{k}.".startswith(searched)}
        file = usercode.file_of(source := experiment.env.source)
        return found | {
            "name": f"{file.name}:{source.rpartition(':')[2]}" if file else source,
            f"{_HASH}code": task.get("env.source"),
            "wrappers": task.get("env.wrappers"),
            "opponents": task.get("self_play.opponents") or opponents or None,
        }


def configurations_of(results: RunResults, prefix: list[str]) -> list[Configuration]:
    """Their labels begin with the words of `prefix`."""
    found, summary = [], results.run.summary
    for trials in summary.configurations():
        words = [trials[0].id] if summary.is_population else []
        words += [f"{path}={in_label(value)}" for path, value in trials[0].params.items()]
        histories = [results.histories[trial.id] for trial in trials]
        label = " ".join(prefix + words) or summary.name
        found.append(Configuration(results, results.run, label, trials, histories))
    return found


def title_of(environment: dict[str, Any], others: Sequence[dict[str, Any]]) -> str:
    """The environment's name, with what sets it apart from the others of that name."""
    namesakes, details = [each for each in others if each["name"] == environment["name"]], []
    for key, value in environment.items():
        if value is not None and any(each.get(key) != value for each in namesakes):
            name = key.removeprefix(_HASH).removeprefix("env.args.")
            is_hash = key.startswith(_HASH)
            details.append(f"{name} {value[:7]}" if is_hash else f"{name}={as_text(value)}")
    return environment["name"] + (f" ({', '.join(details)})" if details else "")


def portable(value: Any, run: Path) -> Any:
    """The value without the run's own folder in its paths, and with 2 for 2.0."""
    if isinstance(value, list):
        return [portable(each, run) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.replace(f"{run}/", "") if isinstance(value, str) else value
