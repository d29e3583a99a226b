"""RLlib's MultiAgentEnvRunner as a shell round our worker, and its episodes as rollouts."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.learner import AddOneTsToEpisodesAndTruncate
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from harness.backends.torch import backend
from harness.backends.torch.actor import ModuleModel, refuse_masked_actions
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.errors import TrialError
from harness.plan.trial import TrialSpec
from harness.rllib.env import TRIAL_SPEC, RLlibEnv, RLlibSampler, masks_of
from harness.rllib.live_envs import LiveEnvRunner, LiveEnvs, context_of
from harness.rllib.names import own_name, rllib_id
from harness.rllib.torch.callback_metrics import CallbackLogger
from harness.rllib.torch.episodes import EpisodeViews
from harness.runners.actor import join_trial
from harness.runners.worker import RolloutWorker
from harness.sampling.rollout import (
    ACTIONS,
    ADVANTAGES,
    LOGITS,
    LOGP,
    OBS,
    REWARDS,
    SET_BY_CALLBACK,
    TERMINATED,
    TRUNCATED,
    VALUE_TARGETS,
    Rollout,
)
from harness.spaces.masks import MASKED_LOGIT

_BOOKKEEPING = {Columns.SEQ_LENS, Columns.LOSS_MASK, Columns.EMBEDDINGS, "weights_seq_no"}
_NOT_INPUTS = {ACTIONS, LOGP, LOGITS, REWARDS, TERMINATED, TRUNCATED}


class TorchRunner(LiveEnvRunner, MultiAgentEnvRunner):
    env: Any
    _is_built = False

    def __init__(self, config: Any, **arguments: Any) -> None:
        join_trial(config.env_config[TRIAL_SPEC], arguments["worker_index"])
        super().__init__(config, **arguments)
        self._spec: TrialSpec = self.config.env_config[TRIAL_SPEC]
        self.stand_ins = [env.unwrapped for env in self.env.envs] if self.env else []
        self.env = LiveEnvs(self.env, self)
        self._module_to_env.prepend(GetMaskedActions(self.stand_ins, self._spec.layout))
        self.episode_views = EpisodeViews(self._spec.layout, self._callbacks)
        self.callback_logger, self._is_built = CallbackLogger(self), True

    @cached_property
    def rollout_worker(self) -> RolloutWorker:  # type: ignore[override]
        spec = self._spec
        models = {
            name: ModuleModel(self.module[rllib_id(spec.layout, name)], spec, name)
            for name in spec.in_framework
        }
        return RolloutWorker(
            spec, backend, models, self.worker_index, partial(_Sampler, self), self._announce
        )

    def make_env(self) -> None:
        if self._is_built:
            self.remake_envs()
        else:
            super().make_env()

    def _new_episode(self, env_index: int, episodes: Any = None) -> None:
        """RLlib's own would ask a live environment for the spaces."""
        episodes = self._ongoing_episodes if episodes is None else episodes
        episodes[env_index] = MultiAgentEpisode(
            observation_space=self.env.single_observation_spaces,
            action_space=self.env.single_action_spaces,
            agent_to_module_mapping_fn=self.config.policy_mapping_fn,
        )
        self._make_on_episode_callback("on_episode_created", env_index, episodes)

    def _make_on_episode_callback(self, which: str, idx: int, episodes: Any) -> None:
        """MultiAgentEpisode marks all of its last agents terminated if any agent was."""
        if which == "on_episode_start":
            self.episode_views.histories[episodes[idx].id_] = self.stand_ins[idx].history
        if which == "on_episode_end":
            for agent, flag in self.stand_ins[idx].last_terminated.items():
                last = episodes[idx].agent_episodes[agent]
                last.is_terminated, last.is_truncated = flag, not flag
        super()._make_on_episode_callback(which, idx, episodes)

    def _announce(self, adapters: Sequence[EnvAdapter]) -> None:
        for callbacks in self._callbacks:
            context = context_of(adapters[0])
            callbacks.on_environment_created(env_runner=self, env=self.env, env_context=context)


class _Sampler(RLlibSampler):
    def __init__(
        self, runner: TorchRunner, envs: Sequence[MultiAgentVectorEnv], seeds: Sequence[int]
    ) -> None:
        super().__init__(runner.stand_ins, envs, seeds)
        self._runner, runner._needs_initial_reset = runner, True
        runner.episode_views.histories.clear()
        self._last_states: dict[str, Any] = {}
        """For each agent whose episode goes on, its recurrent state where the last sample ended."""
        # RLlib's learner connectors, the user's included, turn episodes into columns.
        self._connectors = runner.config.build_learner_connector(None, None, device="cpu")
        self._connectors.prepend(AddOneTsToEpisodesAndTruncate())

    def run_rllib(self, steps: int, whole_episodes: bool) -> tuple[dict[str, Rollout], int]:
        runner = self._runner
        episodes = [] if whole_episodes else runner.sample(num_timesteps=steps)
        # For whole episodes the plan has one environment: RLlib would abandon those of the others.
        while whole_episodes and sum(map(len, episodes)) < steps:
            episodes += runner.sample(num_episodes=1)
        taken = sum(episode.env_steps() for episode in episodes)
        episodes = runner.episode_views.for_learning(episodes)
        if not episodes:
            return {}, taken
        for episode in episodes:
            for agent_episode in episode.agent_episodes.values():
                self._repair(agent_episode)
        batches = self._connectors(
            rl_module=runner.module, batch={}, episodes=episodes, shared_data={}
        )
        return {name: _rollout(batch) for name, batch in batches.items()}, taken

    def drain_callback_metrics(self) -> list[Any]:
        return self._runner.callback_logger.drain()

    def _repair(self, episode: Any) -> None:
        """MultiAgentEpisode loses an agent's recurrent state between samples."""
        if Columns.STATE_OUT not in episode.extra_model_outputs:
            return
        states = [
            episode.get_extra_model_outputs(Columns.STATE_OUT, i) for i in range(len(episode))
        ]
        if episode.id_ in self._last_states:
            buffer = InfiniteLookbackBuffer(
                [self._last_states.pop(episode.id_), *states], lookback=1
            )
            if episode.is_numpy:
                buffer.finalize()
            episode.extra_model_outputs[Columns.STATE_OUT] = buffer
        if not episode.is_done:
            self._last_states[episode.id_] = states[-1]


def _rollout(batch: dict[str, Any]) -> Rollout:
    """In `batch`, each trajectory ends with a masked row that holds its final observation."""
    loss_mask = batch[Columns.LOSS_MASK].numpy().astype(bool)
    is_recurrent, is_row = Columns.STATE_IN in batch, np.ones_like(loss_mask)
    if is_recurrent:
        is_row = np.arange(loss_mask.shape[1]) < batch[Columns.SEQ_LENS].numpy()[:, None]
    rows = {
        key: values.detach().numpy()[is_row]
        for key, values in batch.items()
        if torch.is_tensor(values) and key not in _BOOKKEEPING and not key.startswith("state_")
    }
    is_final = ~loss_mask[is_row]
    for key in (OBS, ACTIONS):
        rows[key] = rows[key].reshape(len(is_final), -1)
    rows[REWARDS], rows[TERMINATED] = (
        rows[REWARDS].astype(np.float32),
        rows[TERMINATED].astype(bool),
    )
    rows[TRUNCATED] = np.roll(is_final, -1) & ~is_final & ~rows[TERMINATED]

    columns = {key: values[~is_final] for key, values in rows.items()}
    if written := columns.keys() & {ADVANTAGES, VALUE_TARGETS}:
        if len(written) == 1:
            raise TrialError(
                f"The learner connector must write {ADVANTAGES} and {VALUE_TARGETS}, or neither."
            )
        columns[SET_BY_CALLBACK] = np.ones(len(columns[REWARDS]), bool)
    after_truncation = np.roll(rows[TRUNCATED], 1)
    final_inputs = {key: rows[key][after_truncation] for key in rows.keys() - _NOT_INPUTS}
    if not is_recurrent:
        return Rollout(columns, final_inputs)
    seq_lens = loss_mask.sum(axis=1)
    states = [part.numpy()[seq_lens > 0] for part in tree.flatten(batch[Columns.STATE_IN])]
    return Rollout(columns, final_inputs, seq_lens[seq_lens > 0], states)


class GetMaskedActions(GetActions):
    """Applies action masks. RLlib's own connector comes next, and leaves actions that are drawn."""

    def __init__(self, envs: Sequence[RLlibEnv], layout: EnvLayout) -> None:
        super().__init__()
        self._envs, self._layout = envs, layout

    def __call__(
        self, *, rl_module: Any, batch: Any, episodes: Any, shared_data: Any = None, **others: Any
    ) -> Any:
        env_of = {episode.id_: env for episode, env in zip(episodes, self._envs, strict=True)}
        for key, agents in shared_data["memorized_map_structure"].items():
            allowed = masks_of([env_of[id_].history.agents[agent][-1] for id_, agent in agents])
            if allowed is None:
                continue
            outputs, logits = batch[key], batch[key].get(LOGITS)
            if logits is not None and logits.shape[-1] == allowed.shape[-1]:
                flags = torch.from_numpy(allowed).to(logits.device).reshape(logits.shape)
                outputs[LOGITS] = logits.where(flags, MASKED_LOGIT)
            self._get_actions(outputs, rl_module[key], others["explore"])
            codec = self._layout.policies[own_name(self._layout, key)].actions
            refuse_masked_actions(outputs[ACTIONS].cpu().numpy(), allowed, codec)
        return batch
