"""Takes a trial through the checks' steps again if it has changed since the run began.

Optuna or PBT may have invented its settings, and a cluster may have lost nodes. The study's
document holds what was fitted, so invented settings have that already.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness import environ, usercode
from harness.checks.layouts import judged, probe_in_a_fork, probed_settings
from harness.checks.prepare import Prepared, freeze
from harness.checks.slow_check import report_if_slow
from harness.cluster import remote
from harness.config import Experiment, Trial
from harness.envs.layout import EnvLayout
from harness.errors import HardwareError
from harness.events import LoggingListener
from harness.plan.resources import make_plan
from harness.plan.trial import TrialSpec
from harness.probing.probe import probe_env
from harness.processes.fresh import FreshProcess
from harness.runs.files import sources


class Replanner:
    def __init__(self, prepared: Prepared, say: Callable[[str], None]) -> None:
        self._prepared, self._say = prepared, say
        self._layouts, self._said = dict(prepared.layouts), set(prepared.notes)
        self.plans = dict(prepared.plan.trials)
        """Each trial's latest."""
        self.prober = FreshProcess(say)
        self.run: Path | None = None
        """The run's folder, once it holds the code."""
        self.copied_sources: dict[str, str] = {}
        """For each reference to the user's code, the reference to its copy in the run."""

    def replan(self, trial: Trial) -> None:
        """Call it as the trial is about to start."""
        prepared = self._prepared
        study, inventory = prepared.study, prepared.inventory
        if inventory.nodes:
            nodes = [n if inventory.gpus else replace(n, cards=0) for n in remote.nodes()]
            num_gpus = sum(node.cards for node in nodes)
            if inventory.gpus and not num_gpus:
                return  # Never fall back to the CPU. The watchdog reports the missing GPU.
            cores, gpus = sum(node.cores for node in nodes), (inventory.gpus * num_gpus)[:num_gpus]
            inventory = replace(inventory, nodes=tuple(nodes), cores=cores, gpus=gpus)
        elif not study.extremes:
            return
        study = replace(study, trials=tuple(trial if t.id == trial.id else t for t in study.trials))
        with suppress(HardwareError):
            plan = make_plan(
                study, inventory, prepared.hooks, prepared.footprint, prepared.workloads
            )
            self.plans[trial.id] = plan.trials[trial.id]

    def spec_for(self, trial: Trial) -> TrialSpec:
        spec, plan = self._prepared.specs[trial.id], self.plans[trial.id]
        if spec.experiment is trial.experiment and spec.plan == plan:
            return spec
        return freeze(trial, self.layout_for(trial.experiment), plan, self._prepared.inventory)[0]

    def layout_for(self, experiment: Experiment) -> EnvLayout:
        if (key := probed_settings(experiment)) in self._layouts:
            return self._layouts[key]
        warm_start, planned = self._prepared.warm_start, experiment
        with environ.restored():
            if run := self.run:  # The user may have edited the originals since.
                inputs = sources.inputs(experiment, run)
                experiment = sources.relocated(experiment, self.copied_sources, run)
                usercode.forget_all_but(str(run / each) for each in self.copied_sources.values())
                layout = self.prober.call(_probe, inputs, experiment)
            else:
                layout = probe_env(experiment)
            notes = judged(self._prepared.study, experiment, layout)
        warm_start.snapshot(planned, layout)  # It gives the layout the trained scales.
        for note in dict.fromkeys(n for n in notes + warm_start.notes if n not in self._said):
            self._said.add(note)
            self._say(f"Warning: {note}")
        self._layouts[key] = layout
        return layout


def _probe(_: sources.Inputs, experiment: Experiment) -> EnvLayout:
    """The inputs take effect as they are unpickled."""
    with report_if_slow(LoggingListener().on_message):
        return probe_in_a_fork(experiment)
