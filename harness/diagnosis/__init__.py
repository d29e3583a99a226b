"""The learning doctor: it names what is wrong with a trial's learning, and the setting to change.

It reads only the trial's results and settings, so a resumed trial gets the same diagnosis.
"""

from collections import defaultdict
from typing import Any

from harness.config import Experiment
from harness.config.score import sign_of
from harness.diagnosis.returns import Context, ScoreHistory
from harness.diagnosis.updates import UpdateHistory, too_few_updates
from harness.envs.layout import EnvLayout
from harness.runs import migrate
from harness.runs.result import Result
from harness.wording import listed


class LearningDoctor:
    def __init__(self) -> None:
        self._returns, self._named = ScoreHistory(), ScoreHistory()
        """The second is of the metric that the `score` setting names."""
        self._updates: dict[str, UpdateHistory] = defaultdict(UpdateHistory)
        self._latest: Result | None = None

    def add(self, result: Result) -> None:
        """Take in the next iteration's result."""
        self._latest = result
        self._returns.add(result, *result.unnamed_score)
        if result.score_metric and result.has_new_score:
            self._named.add(result, result.score, result.score_sem, sign_of(result.score_mode))
        if migrate.lacks_diagnostics(result.policies):
            self.forget_scores()
        for name, stats in result.policies.items():
            if "approx_kl" in stats:
                self._updates[name].add(dict[str, Any](stats))

    def forget_scores(self) -> None:
        """For a change of task, after which earlier scores cannot be compared with later ones."""
        self._returns = ScoreHistory(is_untrained_at_first=False)
        self._named = ScoreHistory(is_untrained_at_first=False)

    def diagnose(self, experiment: Experiment, layout: EnvLayout) -> dict[str, str]:
        """Each symptom's name, and a text that has the measurement and the fix."""
        by_symptom: dict[str, dict[str, str]] = defaultdict(dict)
        is_warm_start = any(map(experiment.origin_of, layout.policies))
        has_improved = is_warm_start or self._returns.has_improved()
        for name, history in self._updates.items():
            actions, training = layout.policies[name].actions, experiment.settings_of(name).training
            found = history.symptoms(experiment, training, actions, has_improved)
            if self._returns.is_constant() and not has_improved:
                found = history.unchanging_reward() or found
            for symptom, text in found.items():
                by_symptom[symptom][name] = text
        found = {}
        for symptom, texts in by_symptom.items():
            first, *others = texts
            also = f" So too for {listed(others)}." if others else ""
            found[symptom] = f"Policy {first}: {texts[first]}{also}"
        if self._latest:
            found |= too_few_updates(experiment, self._latest)
        gammas = (experiment.settings_of(name).training.gamma for name in self._updates)
        context = Context(
            is_warm_start,
            min((each for each in gammas if each != "auto"), default=None),
            any(each.has_sparse_rewards for each in self._updates.values()),
            bool(experiment.score) and self._returns.has_risen(),
        )
        scores = self._named if experiment.score else self._returns
        found |= self._returns.greedy_symptom(experiment)
        return found | scores.symptom(experiment, context)
