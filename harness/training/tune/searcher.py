"""Hands Tune the trials that are still to run, as resources become free."""

from collections import deque
from typing import Any

from ray.tune.search import Searcher

from harness.config import Study
from harness.config.search import Distribution
from harness.config.sweep import config_of
from harness.runs.score import Score
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.state import TrialState


class NotPickled:
    """Not pickled by Tune: these objects hold the console, and a resume rebuilds them."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class TrialQueue(NotPickled, Searcher):
    def __init__(self, study: Study, recorder: RunRecorder, at_once: int) -> None:
        super().__init__()
        self._recorder, self._at_once = recorder, at_once
        self._queue = deque(recorder.unfinished)
        self.with_tune: list[TrialState] = []
        """The trials that Tune has been handed, and has not ended yet."""
        is_optuna = study.experiment.search.searcher == "optuna"
        self._optuna = _Optuna(study, recorder) if is_optuna else None

    def suggest(self, trial_id: str) -> Any:
        if not self._queue or len(self.with_tune) >= self._at_once:
            return None if self.with_tune else Searcher.FINISHED
        self.with_tune.append(state := self._queue.popleft())
        if self._optuna:
            self._optuna.draw_for(state)
        return config_of(self._recorder.current_trial(state))

    def take_back(self, state: TrialState, *, restart: bool = False) -> None:
        """Free the place of a trial that Tune has ended. A restart goes to the queue's front."""
        self.with_tune = [each for each in self.with_tune if each is not state]
        if restart:
            self._queue.appendleft(state)
        elif self._optuna:
            self._optuna.learn_from(state)

    def close(self) -> None:
        self._queue.clear()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Nothing to do yet: `take_back` is called once it is known whether the trial restarts."""

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "wb").close()


class _Optuna:
    """All seeds of a sample get one draw, and Optuna is told their mean score."""

    def __init__(self, study: Study, recorder: RunRecorder) -> None:
        from optuna.samplers import TPESampler
        from ray.tune.search.optuna import OptunaSearch

        self._recorder, self._space = recorder, study.experiment.search.space
        states, seeds = list(recorder.trials.values()), study.experiment.seeds
        samples = [states[at : at + len(seeds)] for at in range(0, len(states), len(seeds))]
        self._sample_of = {state: sample for sample in samples for state in sample}
        self._has_stages = any(each.curriculum for each in study.variants())
        self._asked: set[str] = set()
        """The ids under which Optuna has made a draw in this process."""
        drawn = [sample[0] for sample in samples if sample[0].summary.params]
        sampler = TPESampler(
            seed=seeds[0] + len(drawn), n_startup_trials=min(10, max(2, len(samples) // 3))
        )
        space = {str(n): _distribution(each) for n, each in enumerate(self._space.values())}
        self._search = OptunaSearch(space, "score", "max", sampler=sampler)
        for state in drawn:
            self.learn_from(state)

    def draw_for(self, state: TrialState) -> None:
        first = self._sample_of[state][0]
        if not (params := first.summary.params):
            self._asked.add(first.name)
            drawn = self._search.suggest(first.name)
            for number, (path, distribution) in enumerate(self._space.items()):
                value, options = drawn[str(number)], distribution.options
                params[path] = options[value] if options else value
        state.summary.params = dict(params)

    def learn_from(self, state: TrialState) -> None:
        sample = self._sample_of[state]
        if not all(each.has_ended for each in sample):
            return
        entries = [each.summary for each in sample]
        finished = [each for each in entries if each.status == "finished"]
        current = (e for e in finished if self._recorder.run.trial(e.id).is_current(e.iterations))
        scores = [each.training_score for each in current if each.training_score.is_known]
        score = Score.over_seeds(scores).as_number(self._has_stages) if scores else None
        if sample[0].name in self._asked:
            result = {"score": score} if scores else None
            self._search.on_trial_complete(sample[0].name, result, error=not scores)
        elif scores:
            values = ((entries[0].params[path], each.options) for path, each in self._space.items())
            point = {str(n): o.index(v) if o else v for n, (v, o) in enumerate(values)}
            self._search.add_evaluated_point(point, score)


def _distribution(distribution: Distribution) -> Any:
    from optuna import distributions

    if distribution.options:
        return distributions.CategoricalDistribution(range(len(distribution.options)))
    assert distribution.bounds
    low, high = distribution.bounds
    if distribution.randint:
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=bool(distribution.loguniform))
