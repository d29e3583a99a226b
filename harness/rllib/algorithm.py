"""RLlib's Algorithm, with our Trainer in place of its iteration.

RLlib's own iterations read different settings on each stack: TensorFlow's PPO ignores grad_clip
and its APPO minibatch_size, and PyTorch's PPO ignores a policy's own gamma.
"""

import os
from abc import ABC, abstractmethod
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from harness.errors import TrialError
from harness.learning.learner import Learner
from harness.learning.trainer import Trainer
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.rllib.config import TrialConfig
from harness.rllib.env import TRIAL_SPEC
from harness.rllib.result_keys import rllib_keys
from harness.runners.remote import RemoteRunners
from harness.runners.worker import PolicyWeights, RolloutResult
from harness.runs.checkpoint import Snapshot
from harness.runs.result import Result


class RunnerGroup(RemoteRunners):
    """Remote runners that are RLlib's. Its own way of replacing one would retry an environment that
    always fails for ever, and it has no public method to list, add or end one."""

    def __init__(self, spec: TrialSpec, group: Any) -> None:
        """`group` is RLlib's EnvRunnerGroup, which has started the first runners."""
        self._group, self._actors = group, group._worker_manager
        self._first = dict(enumerate(self._actors.actors().values(), 1))
        self.callback_metrics: list[Any] = []
        """What the user's callbacks logged on the runners during the last batch."""
        super().__init__(spec, group.local_env_runner.rollout_worker, self._make)

    def sample(self, weights: PolicyWeights, *, is_final: bool = False) -> RolloutResult:
        result = super().sample(weights, is_final=is_final)
        self.callback_metrics = result.callback_metrics
        return result

    def _make(self, index: int) -> Any:
        if index in self._first:
            return self._first.pop(index)
        runner = self._group._make_worker(
            env_creator=self._group._env_creator,
            validate_env=None,
            worker_index=index,
            num_workers=self.spec.plan.env_runners,
            recreated_worker=True,
            config=self._group._remote_config_obj_ref,
        )
        self._actors.add_actors([runner])
        return runner

    def _end(self, runner: Any) -> None:
        super()._end(runner)
        for number, each in list(self._actors.actors().items()):
            if each is runner:  # A callback's foreach_env_runner would fail on it.
                self._actors.remove_actor(number)


class TrainerAlgorithm(Algorithm, ABC):
    @classmethod
    def get_default_config(cls) -> TrialConfig:
        return TrialConfig()

    @classmethod
    def check_resources(cls, config: TrialConfig, plan: TrialPlan) -> None:
        """RLlib would wait for ever on an actor for which the plan has reserved nothing."""
        asked = cls.default_resource_request(config).bundles
        if asked != plan.bundles():
            raise TrialError(f"RLlib asks for {asked}, but the plan reserved {plan.bundles()}.")

    def setup(self, config: TrialConfig) -> None:
        super().setup(config)
        spec: TrialSpec = config.env_config[TRIAL_SPEC]
        learners = [self.make_learner(spec, name) for name in spec.layout.policies]
        self._runners = RunnerGroup(spec, self.env_runner_group)
        self.trainer = Trainer(spec, learners, self._runners)
        self._stage = 0
        self.unreported_metrics: dict[str, None] = {}
        """What callbacks have logged that is not a number."""

    def step(self) -> dict[str, Any]:
        result = self.trainer.iterate().row()
        if (stage := self.trainer.curriculum.stage) != self._stage:
            self._stage = stage
            self.metrics.delete(ENV_RUNNER_RESULTS, key_error=False)
        self._custom_metrics: dict[str, Any] = {}
        if logged := self._runners.callback_metrics:
            result["callbacks"], self._custom_metrics = self.reduce_callback_metrics(logged)
        if names := ", ".join(self.unreported_metrics):
            text = f"What callbacks log as {names} is not a number, and is not reported."
            result["warnings"].append(text)
        return result

    def log_result(self, result: dict[str, Any]) -> None:
        """RLlib calls on_train_result here, after it has compiled the iteration's metrics."""
        if self.trainer.spec.experiment.rllib.callbacks.callbacks_class:
            with rllib_keys(result, self.trainer, self._custom_metrics):
                super().log_result(result)
            logged = self.metrics.compile()
            logged = logged.pop(ENV_RUNNER_RESULTS, {}) | logged
            if logged := result.pop("callbacks", {}) | logged:
                result["callbacks"] = logged
        else:
            super().log_result(result)
        # A callback may have overwritten the count, and RLlib's config is not the trial's.
        ours = {"iterations": self.trainer.iteration, "config": {}}
        judged = self.trainer.judge(Result.of(result | ours, "After on_train_result")).row()
        result.clear()
        result.update(judged)

    def snapshot(self) -> Snapshot:
        return self.trainer.snapshot()

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self.trainer.load_snapshot(snapshot)
        self._iteration = snapshot.iteration  # Tune's counter has no setter.

    def cleanup(self) -> None:
        self.trainer.close()
        super().cleanup()

    def _setup_logdir(self) -> None:
        # RLlib would leave an empty folder in ~/ray_results for every trial.
        self._logdir = os.getcwd()

    @abstractmethod
    def make_learner(self, spec: TrialSpec, policy: str) -> Learner:
        """A learner that trains RLlib's own copy of the model, which callbacks can reach."""

    @abstractmethod
    def reduce_callback_metrics(self, logged: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the runners' callbacks logged: as we report it, and as RLlib's `custom_metrics`."""
