"""Remote runners that are RLlib's, for users' callbacks and connectors.

RLlib's own way of replacing a runner is not used: it would retry an environment that always fails
for ever. Its EnvRunnerGroup has no public method to list, add or end a runner.
"""

from typing import Any

from harness.plan.trial import TrialSpec
from harness.runners.remote import RemoteRunners
from harness.runners.worker import PolicyWeights, RolloutResult


class RunnerGroup(RemoteRunners):
    def __init__(self, spec: TrialSpec, group: Any) -> None:
        """`group` is RLlib's EnvRunnerGroup, which has started the first runners."""
        self._group, self._actors = group, group._worker_manager
        self._first = dict(enumerate(self._actors.actors().values(), 1))
        self.callback_metrics: list[Any] = []
        """What the user's callbacks logged on the runners during the last batch."""
        super().__init__(spec, group.local_env_runner.rollout_worker, self._make)

    def sample(self, weights: PolicyWeights) -> RolloutResult:
        result = super().sample(weights)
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
