"""Hands Tune the trials that are still to run, as places come free."""

from collections import deque
from statistics import fmean
from typing import Any

from ray.tune.search import Searcher

from harness.config import Study
from harness.config.search import Distribution
from harness.config.sweep import config_of
from harness.training.tune.recorder import RunRecorder


class NotPickled:
    """Tune pickles what it is given. Ours hold the terminal, and are rebuilt from the run."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class TrialQueue(NotPickled, Searcher):
    def __init__(self, study: Study, recorder: RunRecorder, at_once: int) -> None:
        super().__init__()
        self._recorder, self._at_once = recorder, at_once
        self._queue = deque(sorted(recorder.unfinished))
        self._out: set[str] = set()
        is_optuna = study.experiment.search.searcher == "optuna"
        self._optuna = _Optuna(study, recorder) if is_optuna else None

    def suggest(self, trial_id: str) -> Any:
        if not self._queue or len(self._out) >= self._at_once:
            return None if self._out else Searcher.FINISHED
        name = self._queue.popleft()
        self._out.add(name)
        if self._optuna:
            self._optuna.draw_for(name)
        return config_of(self._recorder.trial(name))

    def ended(self, name: str, *, again: bool = False) -> None:
        self._out.discard(name)
        if again:
            self._queue.appendleft(name)
        elif self._optuna:
            self._optuna.learn_from(name)

    def close(self) -> None:
        self._queue.clear()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`ended` comes later, when it is known whether the trial starts again."""

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "wb").close()


class _Optuna:
    """All seeds of a sample get one draw, and Optuna is told their mean score."""

    def __init__(self, study: Study, recorder: RunRecorder) -> None:
        from optuna.samplers import TPESampler
        from ray.tune.search.optuna import OptunaSearch

        self._recorder, self._space = recorder, study.experiment.search.space
        names, seeds = list(recorder.entries), study.experiment.seeds
        samples = [names[at : at + len(seeds)] for at in range(0, len(names), len(seeds))]
        self._siblings = {name: sample for sample in samples for name in sample}
        self._asked: set[str] = set()
        drawn = [s[0] for s in samples if recorder.entries[s[0]].params]
        sampler = TPESampler(
            seed=seeds[0] + len(drawn), n_startup_trials=min(10, max(2, len(samples) // 3))
        )
        space = {str(n): _distribution(each) for n, each in enumerate(self._space.values())}
        self._search = OptunaSearch(space, "score", "max", sampler=sampler)
        for name in drawn:
            self.learn_from(name)

    def draw_for(self, name: str) -> None:
        sample, entries = self._siblings[name], self._recorder.entries
        if not (params := entries[sample[0]].params):
            self._asked.add(sample[0])
            drawn = self._search.suggest(sample[0])
            for number, (path, distribution) in enumerate(self._space.items()):
                value, options = drawn[str(number)], distribution.options
                params[path] = options[value] if options else value
        entries[name].params = dict(params)

    def learn_from(self, name: str) -> None:
        sample = self._siblings[name]
        if self._recorder.unfinished.intersection(sample):
            return
        entries = [self._recorder.entries[each] for each in sample]
        finished = [each for each in entries if each.status == "finished"]
        current = (e for e in finished if self._recorder.run.trial(e.id).is_current(e.iterations))
        scores = [each.score for each in current if each.score is not None]
        if sample[0] in self._asked:
            result = {"score": fmean(scores)} if scores else None
            self._search.on_trial_complete(sample[0], result, error=not scores)
        elif scores:
            values = ((entries[0].params[path], each.options) for path, each in self._space.items())
            point = {str(n): o.index(v) if o else v for n, (v, o) in enumerate(values)}
            self._search.add_evaluated_point(point, fmean(scores))


def _distribution(distribution: Distribution) -> Any:
    from optuna import distributions

    if distribution.options:
        return distributions.CategoricalDistribution(range(len(distribution.options)))
    assert distribution.bounds
    low, high = distribution.bounds
    if distribution.randint:
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=bool(distribution.loguniform))
