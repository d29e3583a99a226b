"""RLlib's MultiAgentEnvRunner, able to hand over columns from either sampler."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate
from ray.rllib.core.columns import Columns
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

from harness.backends.rllib.env import WAS_TERMINATED, RLlibEnv
from harness.backends.rllib.env_runner import Runner
from harness.backends.torch.actor import Actor
from harness.backends.torch.learner import tensors
from harness.models.numpy_mlp import DenseWeights
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout as c

_BOOKKEEPING = {
    Columns.SEQ_LENS,
    Columns.LOSS_MASK,
    Columns.EMBEDDINGS,
    Columns.TRUNCATEDS,
    "weights_seq_no",
}


class TorchRunner(Runner, MultiAgentEnvRunner):
    module: Any
    env: Any

    def make_actor(self, policy: str, rng: np.random.Generator) -> Actor:
        return Actor(self.module[policy], self.spec.layout.policies[policy], rng)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """On one thread: on busy cores, each small operation would wait for the others' turn."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def seed_framework(self, seed: int) -> None:
        torch.manual_seed(seed)

    def dense_weights(self, policy: str) -> DenseWeights:
        return self.module[policy].dense_weights()

    def load_weights(self, weights: dict[str, Arrays]) -> None:
        for name, arrays in weights.items():
            self.module[name].load_state_dict(tensors(arrays))

    def rllib_envs(self) -> list[RLlibEnv]:
        return [env.unwrapped for env in self.env.unwrapped.envs]

    def rllib_metrics(self) -> list[Any]:
        return [self.get_metrics()]

    def rllib_columns(self, steps: int) -> tuple[dict[str, c.Columns], int]:
        whole = self.config.batch_mode == "complete_episodes"
        episodes = self._whole_episodes(steps) if whole else self.sample(num_timesteps=steps)
        taken = sum(episode.env_steps() for episode in episodes)
        episodes = [episode for episode in episodes if episode.agent_episodes]
        for episode in episodes:
            for life in episode.agent_episodes.values():
                self._repair(life)
        if not episodes:
            return {}, taken
        batches = self._pipeline(rl_module=self.module, batch={}, episodes=episodes, shared_data={})
        return {name: self._columns(name, batch) for name, batch in batches.items()}, taken

    def _repair(self, life: Any) -> None:
        """Restore what MultiAgentEpisode loses: how a life ended, and its state across a cut."""
        if life.is_done:
            life.is_terminated = life.get_infos(-1)[WAS_TERMINATED]
            life.is_truncated = not life.is_terminated
        if Columns.STATE_OUT not in life.extra_model_outputs:
            return
        states = [life.get_extra_model_outputs(Columns.STATE_OUT, i) for i in range(len(life))]
        if life.id_ in self._states_at_cut:
            buffer = InfiniteLookbackBuffer(
                [self._states_at_cut.pop(life.id_), *states], lookback=1
            )
            if life.is_numpy:
                buffer.finalize()
            life.extra_model_outputs[Columns.STATE_OUT] = buffer
        if not life.is_done:
            self._states_at_cut[life.id_] = states[-1]

    @cached_property
    def _states_at_cut(self) -> dict[str, Any]:
        return {}

    def _whole_episodes(self, steps: int) -> list[Any]:
        """There is one environment here: with more, RLlib abandons the unfinished episodes."""
        episodes: list[Any] = []
        while sum(map(len, episodes)) < steps:
            episodes += self.sample(num_episodes=1)
        return episodes

    @cached_property
    def _pipeline(self) -> Any:
        """RLlib's learner connectors, less its advantages, which use one gamma for all policies."""
        pipeline = self.config.build_learner_connector(None, None, device=self._device)
        if self.spec.experiment.algorithm == "PPO":
            pipeline.prepend(AddOneTsToEpisodesAndTruncate())
        return pipeline

    @torch.no_grad()
    def _columns(self, name: str, batch: dict[str, Any]) -> c.Columns:
        """Each trajectory in `batch` ends with a masked row that holds its last observation."""
        mask = batch[Columns.LOSS_MASK].numpy().astype(bool)
        batch[c.VALUES] = self.module[name].eval().compute_values(batch)
        unpadded = np.ones_like(mask)
        if Columns.STATE_IN in batch:
            unpadded = np.arange(mask.shape[1]) < batch[Columns.SEQ_LENS].numpy()[:, None]
        flat = {
            key: values.numpy()[unpadded]
            for key, values in batch.items()
            if torch.is_tensor(values) and key != Columns.SEQ_LENS and not key.startswith("state_")
        }
        real, training = mask[unpadded], self.spec.experiment.settings_of(name).training
        flat[c.REWARDS] = flat[c.REWARDS].astype(np.float32)
        flat[c.TERMINATED] = flat[c.TERMINATED].astype(bool)
        flat[c.ENDS] = ~np.roll(real, -1)
        flat[c.NEXT_VALUES] = np.roll(flat[c.VALUES], -1) * ~flat[c.TERMINATED]
        flat[c.TARGETS] = compute_value_targets(
            flat[c.VALUES], flat[c.REWARDS], flat[c.TERMINATED], flat[c.ENDS],
            training.gamma, training.lambda_,
        )  # fmt: skip
        flat[c.ADVANTAGES] = flat[c.TARGETS] - flat[c.VALUES]
        rows = {key: values[real] for key, values in flat.items() if key not in _BOOKKEEPING}
        for key in (c.OBS, c.ACTIONS):
            rows[key] = rows[key].reshape(len(rows[key]), -1)
        if Columns.STATE_IN not in batch:
            return c.Columns(rows)
        lengths = mask.sum(axis=1)
        states = [part.numpy()[lengths > 0] for part in tree.flatten(batch[Columns.STATE_IN])]
        return c.Columns(rows, lengths[lengths > 0], states)
