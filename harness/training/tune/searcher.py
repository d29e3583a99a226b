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
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._recorder, self._space = recorder, study.experiment.search.space
        states, seeds = list(recorder.trials.values()), study.experiment.seeds
        samples = [states[at : at + len(seeds)] for at in range(0, len(states), len(seeds))]
        self._sample_of = {state: sample for sample in samples for state in sample}
        self._has_stages = any(each.curriculum for each in study.variants())
        self._asked: dict[str, Any] = {}
        """Optuna's trial for each sample that it has drawn in this process."""
        drawn = [sample[0] for sample in samples if sample[0].summary.params]
        sampler = optuna.samplers.TPESampler(
            seed=seeds[0] + len(drawn), n_startup_trials=min(10, max(2, len(samples) // 3))
        )
        self._study = optuna.create_study(sampler=sampler, direction="maximize")
        self._distributions = {path: _distribution(each) for path, each in self._space.items()}
        for state in drawn:
            self.learn_from(state)

    def draw_for(self, state: TrialState) -> None:
        first = self._sample_of[state][0]
        if not (params := first.summary.params):
            drawn = self._asked[first.name] = self._study.ask(self._distributions)
            for path, value in drawn.params.items():
                options = self._space[path].options
                params[path] = options[value] if options else value
        state.summary.params = dict(params)

    def learn_from(self, state: TrialState) -> None:
        from optuna.trial import TrialState as Outcome
        from optuna.trial import create_trial

        sample = self._sample_of[state]
        if not all(each.has_ended for each in sample):
            return
        entries = [each.summary for each in sample]
        finished = [each for each in entries if each.status == "finished"]
        current = (e for e in finished if self._recorder.run.trial(e.id).is_current(e.iterations))
        scores = [each.training_score for each in current if each.training_score.is_known]
        score = Score.over_seeds(scores).as_number(self._has_stages) if scores else None
        if asked := self._asked.pop(sample[0].name, None):
            self._study.tell(asked, score, None if scores else Outcome.FAIL)
        elif scores:
            values = {path: entries[0].params[path] for path in self._space}
            for path, each in self._space.items():
                values[path] = each.options.index(values[path]) if each.options else values[path]
            self._study.add_trial(
                create_trial(params=values, distributions=self._distributions, value=score)
            )


def _distribution(distribution: Distribution) -> Any:
    from optuna import distributions

    if distribution.options:
        return distributions.CategoricalDistribution(range(len(distribution.options)))
    assert distribution.bounds
    low, high = distribution.bounds
    if distribution.randint:
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=bool(distribution.loguniform))
