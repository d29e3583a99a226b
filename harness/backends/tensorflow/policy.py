"""RLlib's PPO and APPO policies, with our networks and distribution."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.algorithms.appo.appo_tf_policy import APPOTF2Policy
from ray.rllib.algorithms.ppo.ppo_tf_policy import PPOTF2Policy
from ray.rllib.policy.view_requirement import ViewRequirement

from harness.algorithms.interfaces import TrialSpec
from harness.algorithms.minibatches import TRACE_STEPS
from harness.backends.tensorflow.distribution import FlatDistribution
from harness.backends.tensorflow.model import build_model
from harness.envs.spec import PolicySpaces
from harness.sampling import rollout as c


class _Ours:
    config: dict[str, Any]
    view_requirements: dict[str, Any]
    model: Any
    _no_tracing = False

    @property
    def spec(self) -> TrialSpec:
        spec: TrialSpec = self.config["env_config"]["job"]
        return spec

    @property
    def layout(self) -> PolicySpaces:
        return self.spec.layout.policies[self.config["__policy_id"]]

    def _init_dist_class(self) -> type:
        return FlatDistribution.of(self.layout.actions)

    def make_model(self, name: str = "policy") -> Any:
        settings = self.spec.experiment.settings_of(self.config["__policy_id"]).model
        return build_model(self.layout, settings, self.config["model"], name)

    def maybe_initialize_optimizer_and_loss(self) -> None:
        """RLlib runs the loss here to learn which columns its sampler may drop. None may be."""
        # The fused legacy Adam is the faster, and on a GPU it needs no XLA compiler.
        self._optimizer = tf.keras.optimizers.legacy.Adam(epsilon=1e-8)
        self._optimizers = [self._optimizer]
        for column in (c.LOGP, c.LOGITS, c.VALUES):
            self.view_requirements[column] = ViewRequirement(used_for_compute_actions=False)
        for column in ("prev_actions", "prev_rewards"):
            if column not in self.model.view_requirements:
                self.view_requirements.pop(column, None)

    def postprocess_trajectory(self, sample_batch: Any, others: Any, episode: Any) -> Any:
        batch = super().postprocess_trajectory(sample_batch, others, episode)  # type: ignore[misc]
        if batch.is_terminated_or_truncated():
            # RLlib would hand over a departed agent's rows again at each of the episode's cuts.
            agent = list(episode._agent_to_index)[batch["agent_index"][0]]
            episode._agent_collectors[agent].agent_steps = 0
        batch[c.ENDS] = np.arange(len(batch)) == len(batch) - 1
        return batch


class PPOPolicy(_Ours, PPOTF2Policy):
    target_model = None


class APPOPolicy(_Ours, APPOTF2Policy):
    def make_model(self, name: str = "policy") -> Any:
        # The loss reads the length of a V-trace stretch from this key.
        self.config["rollout_fragment_length"] = TRACE_STEPS
        self.target_model = super().make_model("target")
        return super().make_model(name)
