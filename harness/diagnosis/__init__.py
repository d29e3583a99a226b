"""The learning doctor: it names what is wrong with a trial's learning, and the setting to change.

It reads only the trial's results and settings, so a resumed trial gets the same diagnosis.
"""

from collections import defaultdict
from typing import Any

from harness.config import Experiment
from harness.diagnosis.returns import ScoreHistory
from harness.diagnosis.updates import UpdateHistory
from harness.envs.layout import EnvLayout
from harness.runs import migrate
from harness.runs.result import Result
from harness.wording import listed


class LearningDoctor:
    def __init__(self) -> None:
        self._scores = ScoreHistory()
        self._updates: dict[str, UpdateHistory] = defaultdict(UpdateHistory)

    def add(self, result: Result) -> None:
        """Take in the next iteration's result."""
        self._scores.add(result)
        if migrate.lacks_diagnostics(result.policies):
            self.forget_scores()
        for name, stats in result.policies.items():
            if "approx_kl" in stats:
                self._updates[name].add(dict[str, Any](stats))

    def forget_scores(self) -> None:
        """For a change of task, after which earlier scores cannot be compared with later ones."""
        self._scores = ScoreHistory(is_untrained_at_first=False)

    def diagnose(self, experiment: Experiment, layout: EnvLayout) -> dict[str, str]:
        """Each symptom's name, and a text that has the measurement and the fix."""
        by_symptom: dict[str, dict[str, str]] = defaultdict(dict)
        is_warm_start = any(map(experiment.origin_of, layout.policies))
        has_improved = is_warm_start or self._scores.has_improved()
        for name, history in self._updates.items():
            actions, settings = layout.policies[name].actions, experiment.settings_of(name)
            found = history.symptoms(experiment, settings.training, actions, has_improved)
            for symptom, text in found.items():
                by_symptom[symptom][name] = text
        found = {}
        for symptom, texts in by_symptom.items():
            first, *others = texts
            also = f" So too for {listed(others)}." if others else ""
            found[symptom] = f"Policy {first}: {texts[first]}{also}"
        return found | self._scores.symptoms(experiment, is_warm_start)
