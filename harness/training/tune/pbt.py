"""Synchronous population-based training: all trials finish a round before any is replaced.

Tune's own scheduler would end every trial's process, and so its running episodes, at each round.
This one leaves a waiting trial as it is, if the machine can hold the whole population. A trial that
is replaced gets a new process, which has seen nothing of its old settings.
"""

import math
import random
from collections import deque
from typing import Any

from ray.tune.schedulers import FIFOScheduler

from harness import clock
from harness.cluster import ray_patches
from harness.config.search import Distribution, Search
from harness.config.sweep import params_in, plain
from harness.plan.resources import Plan
from harness.training.tune.callback import TrialCallback
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import name_of
from harness.training.tune.searcher import NotPickled

# Tune's defaults.
QUANTILE, RESAMPLE_PROBABILITY, PERTURBATIONS = 0.25, 0.25, (1.2, 0.8)
PATIENCE_SECONDS = 120
"""Seconds for which the whole population may wait for one trial's resources."""


class Pbt(NotPickled, FIFOScheduler):
    def __init__(
        self, search: Search, plan: Plan, recorder: RunRecorder, trials: TrialCallback
    ) -> None:
        super().__init__()
        self._search, self._plan, self._recorder, self._trials = search, plan, recorder, trials
        furthest = max(state.summary.iterations for state in recorder.unfinished)
        self._round_end = (furthest // search.every + 1) * search.every
        self._holds_population, self._last_training = plan.holds_population, clock.now()
        self._arrived: set[Any] = set()
        """The trials that have finished the round."""
        self._ready: deque[Any] = deque()
        """The trials that wait for free cores, in the order in which they get them."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        iteration = result["iterations"]
        if iteration >= self._round_end and iteration % self._search.every == 0:
            self._arrived.add(trial)
        elif len(self._training(tune_controller)) > self._plan.concurrent_trials:
            self._ready.append(trial)  # Tune starts every trial's first iteration at once.
        else:
            return str(self.CONTINUE)
        self._trials.set_waiting(trial, True)
        if not self._holds_population:
            tune_controller.pause_trial(trial, should_checkpoint=False)
        return str(self.NOOP)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Tune calls this at each step of its loop, so it is also where a round is ended."""
        self._arrived = {trial for trial in self._arrived if not trial.is_finished()}
        arrived = set(map(name_of, self._arrived))
        if arrived and all(state.name in arrived for state in self._recorder.unfinished):
            self._end_round(tune_controller)
        while self._ready and len(self._training(tune_controller)) < self._plan.concurrent_trials:
            trial = self._ready.popleft()
            if trial.status == trial.PAUSED:
                return trial
            if not trial.is_finished():
                self._trials.set_waiting(trial, False)
                ray_patches.continue_training(tune_controller, trial)
        pending = next((t for t in tune_controller.get_trials() if t.status == t.PENDING), None)
        if not pending or self._training(tune_controller):
            self._last_training = clock.now()
        elif self._holds_population and clock.now() - self._last_training > PATIENCE_SECONDS:
            self._make_room(tune_controller)
        return pending

    def _make_room(self, tune_controller: Any) -> None:
        """Pause the waiting trials. On a cluster that has shrunk, they block the last one."""
        self._holds_population = False
        self._recorder.listener.on_message(
            "Warning: Ray has no room for PBT's whole population, so its trials take turns, and "
            "lose their running episodes at each round."
        )
        for trial in self._arrived:
            tune_controller.pause_trial(trial, should_checkpoint=False)

    def _training(self, tune_controller: Any) -> list[Any]:
        live = (each for each in tune_controller.get_trials() if not each.is_finished())
        started = (each for each in live if each.status != each.PENDING or each.last_result)
        return [each for each in started if each not in self._arrived and each not in self._ready]

    def _end_round(self, tune_controller: Any) -> None:
        entries = {each: self._recorder.trials[name_of(each)].summary for each in self._arrived}
        # A trial that restarted from this round's checkpoint is already in the next round.
        due = [each for each in self._arrived if entries[each].iterations <= self._round_end]
        due.sort(key=name_of)
        scores = {t: score for t in due if (score := entries[t].training_score).is_known}
        ranked = sorted(scores, key=scores.__getitem__)
        count = min(math.ceil(QUANTILE * len(ranked)), len(ranked) // 2)
        for trial in ranked[:count]:
            ours = trial.config["trial"]
            rng = random.Random(f"{ours['seed']} {ours['id']} {self._round_end}")
            donor = rng.choice(ranked[-count:])
            if scores[donor] > scores[trial]:
                values = {
                    path: plain(perturbed(value, self._search.space[path], rng))
                    for path, value in params_in(donor.config, self._search).items()
                }
                trial.set_config({"trial": ours | values})
                self._trials.clone(trial, donor)
                tune_controller.pause_trial(trial, should_checkpoint=False)
        self._arrived -= set(due)
        self._ready += due
        self._round_end += self._search.every


def perturbed(value: Any, distribution: Distribution, rng: random.Random) -> Any:
    """As in Tune's PBT: a new draw, or else a neighbour of the value."""
    options, bounds = distribution.options, distribution.bounds
    if rng.random() < RESAMPLE_PROBABILITY or (options and value not in options):
        return distribution.draw(rng)
    if options:
        index = options.index(value) + rng.choice((-1, 1))
        return options[min(max(index, 0), len(options) - 1)]
    assert bounds
    value = min(max(value * rng.choice(PERTURBATIONS), bounds[0]), bounds[1])
    return round(value) if distribution.randint else value
