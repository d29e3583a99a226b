"""RLlib's RolloutWorker as a shell round ours, and its sampler's batches as rollouts."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from ray.rllib import evaluation
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID

from harness.backends.tensorflow import backend
from harness.backends.tensorflow.actor import KerasModel
from harness.envs.adapters import EnvAdapter
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.models.actor import ActionSampler
from harness.plan.trial import TrialSpec
from harness.rllib.env import TRIAL_SPEC, History, RLlibSampler, masks_of
from harness.rllib.live_envs import LiveEnvRunner, LiveEnvs, context_of, users_env
from harness.rllib.names import either_id, own_name
from harness.rllib.tensorflow.policy import BEFORE_CALLBACK, IS_LAST, NEXT, NEXT_OBS, restore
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
from harness.seeding import Stream

_BOOKKEEPING = {"infos", NEXT_OBS, "seq_lens", "eps_id", "unroll_id", "agent_index", "env_id", "t"}


class TensorFlowRunner(LiveEnvRunner, evaluation.RolloutWorker):
    async_env: Any
    rng: np.random.Generator
    """For masked actions. RLlib's sampler seeds it."""
    _shows_live_env = False

    def __init__(self, **arguments: Any) -> None:
        join_trial(arguments["config"].env_config[TRIAL_SPEC], arguments["worker_index"])
        super().__init__(**arguments)
        self._spec: TrialSpec = self.config.env_config[TRIAL_SPEC]
        if self.sampler:
            loop = self.sampler._env_runner_obj
            self.async_env = loop._base_env = LiveEnvs(self.async_env, self)
            loop._do_policy_eval = partial(self._act, loop._do_policy_eval)
        self._shows_live_env = True
        for name in ("on_episode_start", "on_episode_step"):
            hook = getattr(self.callbacks, name)
            setattr(self.callbacks, name, partial(self._with_all_infos, hook))
        self.callbacks.on_episode_end = partial(self._end_episode, self.callbacks.on_episode_end)

    @property
    def env(self) -> Any:
        """The first live environment, as in RLlib."""
        if not self._shows_live_env:
            return self._stand_in
        return next(iter(self.foreach_env(lambda env: env)), None)

    @env.setter
    def env(self, stand_in: Any) -> None:
        self._stand_in = stand_in

    @cached_property
    def rollout_worker(self) -> RolloutWorker:  # type: ignore[override]
        spec = self._spec
        models = {
            name: KerasModel(self.get_policy(name).model, spec, name) for name in spec.in_framework
        }
        return RolloutWorker(
            spec, backend, models, self.worker_index, partial(_Sampler, self), self._announce
        )

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        return super().get_policy(either_id(self.config.env_config[TRIAL_SPEC].layout, policy_id))

    def get_spaces(self) -> dict[str, Any]:
        """RLlib's own would open the live environments while the algorithm is set up."""
        policies = self.policy_map.items()
        return {name: (each.observation_space, each.action_space) for name, each in policies}

    def make_env(self) -> None:
        self.remake_envs()

    def history_of(self, env: int) -> History:
        history: History = self.async_env.stand_ins.envs[env].history
        return history

    def _act(self, unmasked: Any, to_eval: dict[str, list[Any]]) -> dict[str, Any]:
        """A Policy cannot be given masks, so where there are any, its actions are drawn again."""
        results, layout = unmasked(to_eval), self._spec.layout
        for key, agents in to_eval.items():
            allowed = masks_of([self.history_of(a.env_id).agents[a.agent_id][-1] for a in agents])
            if allowed is None:
                continue
            actions, state, outputs = results[key]
            codec = layout.policies[own_name(layout, key)].actions
            rows, logp, logits = ActionSampler(codec, self.rng)(outputs[LOGITS], True, allowed)
            drawn = {LOGP: logp, "action_prob": np.exp(logp), LOGITS: logits}
            results[key] = rows.reshape(actions.shape).astype(actions.dtype), state, outputs | drawn
        return results

    def _with_all_infos(self, hook: Any, *, episode: Any, env_index: int, **others: Any) -> None:
        """RLlib keeps only the infos of agents that have acted and observe again."""
        infos = self.history_of(env_index).infos
        del infos[:-1]
        for agent, info in infos[-1].items():
            episode.set_last_info(agent, info)
        hook(episode=episode, env_index=env_index, **others)

    def _end_episode(self, hook: Any, *, episode: Any, env_index: int, **others: Any) -> None:
        """An episode from an earlier stage of the curriculum is not reported."""
        hook(episode=episode, env_index=env_index, **others)
        if self.rollout_worker.is_outdated(env_index):
            episode.custom_metrics.clear()
            episode.hist_data.clear()

    def _announce(self, adapters: Sequence[EnvAdapter]) -> None:
        for each in adapters:
            self.callbacks.on_sub_environment_created(
                worker=self, sub_environment=users_env(each), env_context=context_of(each)
            )


class _Sampler(RLlibSampler):
    def __init__(
        self, runner: TensorFlowRunner, envs: Sequence[MultiAgentVectorEnv], seeds: Sequence[int]
    ) -> None:
        stand_ins, loop = runner.async_env.stand_ins, runner.sampler._env_runner_obj
        super().__init__(stand_ins.envs, envs, seeds)
        self._runner, runner.rng = runner, np.random.default_rng([*seeds, Stream.ACTIONS])
        # This stack has no way to give up the episodes of earlier environments.
        stand_ins._init_env_state()
        for running in (stand_ins.terminateds, stand_ins.truncateds):
            running.clear()
        for running in (loop._active_episodes, loop._batch_builders):
            running.clear()
        for policy, env_id in product(runner.policy_map.values(), range(len(envs))):
            policy.agent_connectors.reset(env_id)
        runner.sampler._env_runner = loop.run()

    def run_rllib(self, steps: int, whole_episodes: bool) -> tuple[dict[str, Rollout], int]:
        """This stack takes the length of a sample and the batch mode from its config."""
        sample = self._runner.sample().as_multi_agent()
        batches = sample.policy_batches.items()
        return {name: _rollout(batch) for name, batch in batches if len(batch)}, sample.env_steps()

    def drain_callback_metrics(self) -> list[Any]:
        logged = (each.hist_data | each.custom_metrics for each in self._runner.get_metrics())
        return list(filter(None, logged))


def _rollout(batch: Any) -> Rollout:
    restore(batch)
    columns = {
        key: np.asarray(values)
        for key, values in batch.items()
        if key not in _BOOKKEEPING and not key.startswith(("state_", "harness/"))
    }
    columns = {key: values for key, values in columns.items() if values.dtype.kind in "biuf"}
    for key in (OBS, ACTIONS):
        columns[key] = columns[key].reshape(len(batch), -1)
    columns[REWARDS] = columns[REWARDS].astype(np.float32)
    truncated = columns[TRUNCATED] = batch[IS_LAST] & ~columns[TERMINATED]
    if BEFORE_CALLBACK + ADVANTAGES in batch:
        changes = [batch[k] != batch[BEFORE_CALLBACK + k] for k in (ADVANTAGES, VALUE_TARGETS)]
        columns[SET_BY_CALLBACK] = np.logical_or(*changes)

    final_inputs = {key: batch[NEXT + key][truncated] for key in columns if NEXT + key in batch}
    final_inputs[OBS] = batch[NEXT_OBS].reshape(len(batch), -1)[truncated]
    count = sum(key.startswith("state_in_") for key in batch)
    states = [batch[f"state_in_{index}"] for index in range(count)]
    return Rollout(columns, final_inputs, np.asarray(batch["seq_lens"]) if states else None, states)
