"""RLlib's RolloutWorker, able to hand over columns from either sampler."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.evaluation.rollout_worker import RolloutWorker

from harness.backends.rllib.env import RLlibEnv
from harness.backends.rllib.env_runner import Runner
from harness.backends.tensorflow.actor import Actor
from harness.backends.tensorflow.learner import assign
from harness.models.numpy_mlp import DenseWeights
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout as c

_BOOKKEEPING = {"infos", "new_obs", "seq_lens", "eps_id", "unroll_id", "agent_index", "env_id", "t"}


class TensorFlowRunner(Runner, RolloutWorker):
    def make_actor(self, policy: str, rng: np.random.Generator) -> Actor:
        own = self.get_policy(policy)
        return Actor(own.model, own.layout, rng, traced=own.config["eager_tracing"])

    def seed_framework(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def dense_weights(self, policy: str) -> DenseWeights:
        return self.get_policy(policy).model.dense_weights()

    def load_weights(self, weights: dict[str, Arrays]) -> None:
        # The local runner's policies are the ones that learn.
        for name, arrays in weights.items() if self.worker_index else ():
            assign(self.policy_map[name].model.variables(), arrays)

    def rllib_envs(self) -> list[RLlibEnv]:
        return self.foreach_env(lambda env: env)

    def rllib_columns(self, steps: int) -> tuple[dict[str, c.Columns], int]:
        """The length of a sample is fixed in the config, so `steps` has already been applied."""
        sample = self.sample().as_multi_agent()
        batches = sample.policy_batches.items()
        return {name: _columns(batch) for name, batch in batches if len(batch)}, sample.env_steps()

    def rllib_metrics(self) -> list[Any]:
        return [episode.custom_metrics for episode in self.get_metrics() if episode.custom_metrics]


def _columns(batch: Any) -> c.Columns:
    rows = {
        key: np.asarray(values)
        for key, values in batch.items()
        if key not in _BOOKKEEPING and not key.startswith("state_")
    }
    rows = {key: values for key, values in rows.items() if values.dtype.kind in "biuf"}
    for key in (c.OBS, c.ACTIONS):
        rows[key] = rows[key].reshape(len(batch), -1)
    rows[c.REWARDS] = rows[c.REWARDS].astype(np.float32)
    count = sum(key.startswith("state_in_") for key in batch)
    states = [batch[f"state_in_{index}"] for index in range(count)]
    return c.Columns(rows, batch["seq_lens"] if states else None, states)
