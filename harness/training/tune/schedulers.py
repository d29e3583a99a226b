"""Asynchronous successive halving (ASHA), which judges a configuration over all its seeds.

Tune's own judges each trial alone, and by a number that knows nothing of stages. On a resume this
one is given the scores in the run directory.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from ray.tune.schedulers import FIFOScheduler

from harness.config.search import Search
from harness.runs.result import Result
from harness.runs.score import Score
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.searcher import NotPickled, TrialQueue


def name_of(trial: Any) -> str:
    return str(trial.config["trial"]["id"])


class Asha(NotPickled, FIFOScheduler):
    """No seed waits for another. One that was stopped goes on if later seeds change the verdict."""

    def __init__(self, search: Search, recorder: RunRecorder, queue: TrialQueue) -> None:
        super().__init__()
        self._search, self._recorder, self._queue = search, recorder, queue
        self._scores: dict[int, dict[str, dict[str, Score]]] = defaultdict(dict)
        """By rung, configuration and trial."""
        self._beaten: dict[str, set[int]] = defaultdict(set)
        """The rungs at which each configuration is out."""
        self._rungs: dict[str, int] = {}
        """The highest that each trial has been judged at."""
        self._curricula: dict[str, str] = {}
        self._stopped: set[str] = set()
        for name, state in recorder.trials.items():
            for result in recorder.run.trial(name).current_results():
                self._judge(name, result)
            if state.summary.stopped_early and self._is_out(name):
                self._stopped.add(name)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = name_of(trial)
        if latest := self._recorder.trials[name].latest:  # Tune's `result` has been flattened.
            self._judge(name, latest)
        for other in sorted(self._stopped, reverse=True):
            if self._recorder.trials[other].has_ended and not self._is_out(other):
                self._revive(other)
        if not self._is_out(name):
            return str(self.CONTINUE)
        self._stopped.add(name)
        return str(self.STOP)

    def _judge(self, name: str, result: Result) -> None:
        """A rung waits for the next measurement, so that none is used for two rungs."""
        search, score, rung = self._search, result.standing, -1
        while result.iterations >= search.every * search.reduction_factor ** (rung + 1):
            rung += 1
        is_new = score.is_known and result.score_age is None
        if not is_new or rung <= self._rungs.get(name, -1):
            return
        self._rungs[name], ours = rung, self._configuration(name)
        experiment = self._recorder.current_trial(self._recorder.trials[name]).experiment
        self._curricula[ours] = repr(experiment.curriculum)
        self._scores[rung].setdefault(ours, {})[name] = score
        self._beaten[ours].discard(rung)
        if self._is_beaten(ours, self._scores[rung]):
            self._beaten[ours].add(rung)

    def _is_beaten(self, ours: str, at_rung: dict[str, dict[str, Score]]) -> bool:
        """Trials with unlike curricula have the same task only in their last stages."""
        stages_left = {k: max(s.stages_left for s in v.values()) for k, v in at_rung.items()}
        comparable = [
            other
            for other in at_rung
            if self._curricula[other] == self._curricula[ours]
            or stages_left[other] == stages_left[ours] == 0
        ]
        stages = {score.stages_left for each in comparable for score in at_rung[each].values()}
        means = {
            each: Score.over_seeds(list(at_rung[each].values())).as_number(len(stages) > 1)
            for each in comparable
        }
        own, share = means.pop(ours), 1 - 1 / self._search.reduction_factor
        return bool(means) and bool(own < np.quantile(list(means.values()), share))

    def _is_out(self, name: str) -> bool:
        reached = self._rungs.get(name, -1)
        return any(rung <= reached for rung in self._beaten[self._configuration(name)])

    def _configuration(self, name: str) -> str:
        """With nothing searched, the seeds compete with each other."""
        return repr(self._recorder.trials[name].summary.params or name)

    def _revive(self, name: str) -> None:
        self._stopped.remove(name)
        state = self._recorder.trials[name]
        if not state.summary.stopped_early:  # It failed instead.
            return
        self._recorder.reopen(state)
        self._queue.take_back(state, restart=True)
