"""A trial that has no use for RLlib's classes, or none for its framework."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from harness.learning.trainer import Trainer
from harness.plan.resources import TrialPlan


class PlainAlgorithm:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.stop = trainer, trainer.close
        self.snapshot, self.load_snapshot = trainer.snapshot, trainer.load_snapshot

    def train(self) -> dict[str, Any]:
        return self._trainer.step().row()


class NoFramework:
    """As much of a Backend as stacks on the CPU use."""

    def limit_resources(self, plan: TrialPlan) -> None:
        pass

    def seed(self, seed: int) -> None:
        pass

    def acting(self) -> AbstractContextManager[Any]:
        return nullcontext()
