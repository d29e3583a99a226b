"""RLlib's Policy, which here holds a model and samples with it, but does not learn.

Users' callbacks read and copy its state, so it shows the learner's as RLlib's own policies do.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from ray.rllib.algorithms.ppo.ppo_tf_policy import PPOTF2Policy
from ray.rllib.models.tf.tf_action_dist import TFActionDistribution
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.space_utils import flatten_to_single_ndarray

from harness.backends.tensorflow.model import build_model
from harness.backends.tensorflow.ops import ops
from harness.errors import TrialError
from harness.learning.networks import TARGET
from harness.models.distribution import Distribution
from harness.plan.trial import TrialSpec
from harness.rllib.env import TRIAL_SPEC, AgentStep, learned_rewards
from harness.rllib.names import own_name
from harness.sampling.rollout import (
    ACTIONS,
    ADVANTAGES,
    LOGITS,
    LOGP,
    OBS,
    REWARDS,
    VALUE_TARGETS,
    VALUES,
)
from harness.spaces.actions import ActionCodec
from harness.spaces.encoders import Encoding
from harness.spaces.observations import ObservationCodec

# Columns that pass from postprocess_trajectory to the runner.
IS_LAST = "harness/is_last"
NEXT = "harness/next_"
"""A prefix: a model input's value at the step after the trajectory's last."""
BEFORE_CALLBACK = "harness/before_callback_"
"""A prefix: a column as it was before on_postprocess_trajectory."""
NEXT_OBS = "new_obs"
_ENCODED = "harness/"
"""A prefix: a column as the network has it."""
_SHOWN = "harness/shown_"
"""A prefix: a column as it was shown, before any hook."""


class SamplingPolicy(PPOTF2Policy):
    _no_tracing = False
    """RLlib's traced subclass reads this, and only the loss initialisation that we skip sets it."""

    learner: Any = None
    """None in a remote runner."""

    @property
    def target_model(self) -> Any:
        return self.learner and self.learner.network.models.get(TARGET)

    @cached_property
    def unscaled_observations(self) -> ObservationCodec:
        """Flattens the environment's observations as RLlib's preprocessors do."""
        space = self._spec.layout.policies[self._name].env_observations.space
        return ObservationCodec(space, Encoding(is_raw=True))

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state()
        if self.learner:
            optimizer = self.learner.get_state(self._name)["optimizer"]
            state["_optimizer_variables"] = list(optimizer.values())
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state | {"_optimizer_variables": None})
        if self.learner and (stored := state.get("_optimizer_variables")):
            own = self.learner.get_state(self._name)
            own["optimizer"] = dict(zip(own["optimizer"], map(np.asarray, stored), strict=True))
            self.learner.set_state(self._name, own)

    def update_target(self, tau: float | None = None) -> None:
        if self.learner:
            training = self._spec.experiment.settings_of(self._name).training
            self.learner.update_target(tau or training.tau, [self._name])

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        self.update_target()

    @property
    def _spec(self) -> TrialSpec:
        spec: TrialSpec = self.config["env_config"][TRIAL_SPEC]
        return spec

    @property
    def _name(self) -> str:
        return own_name(self._spec.layout, self.config["__policy_id"])

    def _init_dist_class(self) -> Any:
        # RLlib has no distribution for a row that mixes discrete and continuous actions.
        return partial(_Distribution, self._spec.layout.policies[self._name].actions)

    def make_model(self) -> Any:
        return build_model(self._spec, self._name)

    def maybe_initialize_optimizer_and_loss(self) -> None:
        """RLlib would run its loss here, to find which columns its sampler must keep."""
        self._optimizer = tf.keras.optimizers.legacy.Adam()  # get_state needs one.
        for column in (LOGP, LOGITS, VALUES):
            self.view_requirements[column] = ViewRequirement(used_for_compute_actions=False)
        for column in ("prev_actions", "prev_rewards"):
            if column not in self.model.view_requirements:
                self.view_requirements.pop(column, None)

    def postprocess_trajectory(self, batch: Any, others: Any = None, episode: Any = None) -> Any:
        if episode is None:  # A callback's own call.
            return super().postprocess_trajectory(batch, others)
        agent = list(episode._agent_to_index)[batch["agent_index"][0]]
        history = episode.worker.history_of(episode.env_id).agents
        if self._spec.experiment.rllib.callbacks.callbacks_class:
            for each, (_, policy, trajectory) in {
                agent: (None, self, batch),
                **(others or {}),
            }.items():
                show(trajectory, history[each], policy.unscaled_observations)
            # on_postprocess_trajectory expects to find RLlib's advantages, and may change them.
            batch = super().postprocess_trajectory(batch, others, episode)
            for key in (ADVANTAGES, VALUE_TARGETS):
                batch[BEFORE_CALLBACK + key] = batch[key].copy()
        del history[agent][:-1]
        if batch.is_terminated_or_truncated():
            # RLlib would hand over a departed agent's rows again with each later fragment.
            episode._agent_collectors[agent].agent_steps = 0
        batch[IS_LAST] = np.arange(len(batch)) == len(batch) - 1
        views = self.model.view_requirements.items()
        if extra := {k: view for k, view in views if k != OBS and not k.startswith("state_")}:
            following = batch.get_single_step_input_dict(extra, index="last")
            for key in extra.keys() & following.keys():
                batch[NEXT + key] = np.repeat(following[key], len(batch), axis=0)
        return batch


class _Distribution(TFActionDistribution):
    def __init__(self, codec: ActionCodec, inputs: Any, model: Any) -> None:
        self._codec, self._flat = codec, Distribution(ops, codec, inputs)
        super().__init__(inputs, model)

    def required_model_output_shape(self, action_space: Any, model_config: Any) -> int:
        return int(self.inputs.shape[-1])

    def logp(self, x: Any) -> Any:
        return self._flat.logp(tf.reshape(x, (-1, self._codec.width)))[:, 0]

    def entropy(self) -> Any:
        return self._flat.entropy()[:, 0]

    def kl(self, other: "_Distribution") -> Any:
        return self._flat.kl(other._flat)[:, 0]

    def deterministic_sample(self) -> Any:
        return self._sample(explore=False)

    def _build_sample_op(self) -> Any:
        return self._sample(explore=True)

    def _sample(self, *, explore: bool) -> Any:
        parts = [
            tf.random.categorical(each, 1) if explore else tf.argmax(each, axis=1)[:, None]
            for each in self._flat.log_probs
        ]
        if (mean := self._flat.mean) is not None:
            noise = tf.random.normal(tf.shape(mean)) if explore else 0.0
            parts.append(mean + tf.exp(self._flat.log_std) * noise)
        actions = tf.concat([tf.cast(part, self._codec.dtype) for part in parts], axis=1)
        return tf.reshape(actions, [-1, *(self._codec.flat_space.shape or ())])


def show(batch: Any, history: list[AgentStep], unscaled: ObservationCodec) -> None:
    """Give a trajectory the environment's values. It ends where the agent's `history` does."""
    if _ENCODED + OBS in batch:
        return
    steps = history[-len(batch) - 1 :]
    del history[:-1]
    batch[REWARDS] = learned_rewards(batch[REWARDS], steps[1:])
    # RLlib's functions for advantages ask the network for the value of this input.
    batch.get_single_step_input_dict = batch.copy(shallow=True).get_single_step_input_dict

    seen = [step.observation for step in steps]
    if isinstance(unscaled.space, spaces.Box):
        shape, dtype = unscaled.space.shape, unscaled.space.dtype
        observations = np.array([np.reshape(each, shape) for each in seen], dtype)
    else:
        observations = unscaled.encode(seen, str)
    actions = np.array([flatten_to_single_ndarray(step.action) for step in steps[1:]])
    shown = {OBS: observations[:-1], NEXT_OBS: observations[1:], ACTIONS: actions}
    for key, values in shown.items():
        batch[_ENCODED + key], batch[_SHOWN + key], batch[key] = batch[key], values, values.copy()


def restore(batch: Any) -> None:
    """Undo `show`. A hook's changes are kept where the network takes the values as shown."""
    for key in (OBS, NEXT_OBS, ACTIONS) if _ENCODED + OBS in batch else ():
        encoded, shown = batch[_ENCODED + key], batch[_SHOWN + key]
        if np.array_equal(batch[key], shown):
            batch[key] = encoded
        elif np.array_equal(shown.ravel(), encoded.ravel()):
            batch[key] = np.asarray(batch[key], encoded.dtype).reshape(encoded.shape)
        else:
            raise TrialError(
                f"A callback changes `{key}` in a batch, but the network takes them encoded. Make "
                f"the change in an env.wrappers entry, or write to `{_ENCODED + key}`."
            )
