"""Samples a batched environment whose tensors are on the GPU.

Observations, actions and logits stay there, in the rollout's store. Rewards, flags and
log-probabilities come to the host once for each batch, for the advantages and the returns.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.backends.torch.tensor_policy import TensorPolicy
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.batched.arrays import on_host
from harness.envs.batched.infos import info_numbers
from harness.envs.batched.worlds import ByAgent, WorldsStep
from harness.envs.layout import AgentValidator
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.info_sums import InfoSum
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.world_batch import WorldEpisodes
from harness.errors import EnvError, FastPathError
from harness.plan.trial import TrialSpec
from harness.runners.gpu_acting import ModelOnGpu
from harness.sampling.rollout import (
    ACTIONS,
    LOGITS,
    LOGP,
    OBS,
    REWARDS,
    STORE_ROW,
    TERMINATED,
    TRUNCATED,
    Rollout,
)
from harness.sampling.sampler import Sampler
from harness.spaces.masks import mask_in

Block = dict[str, dict[str, Tensor]]
"""For each policy, its columns for all of its agents in all worlds at one time."""


class TensorSampler(Sampler):
    def __init__(
        self,
        spec: TrialSpec,
        adapter: OneWorldAdapter,
        seed: int,
        models: dict[str, ModelOnGpu],
        normalizers: dict[str, Normalizer],
        stats: EpisodeStats,
    ) -> None:
        self._spec, self._worlds, self._stats = spec, adapter.worlds, stats
        validator, self._step = AgentValidator(spec.layout), adapter.worlds.reset(seed)
        admitted = {agent: validator.admit(agent, adapter) for agent in adapter.worlds.agents}
        self._policy_names = [name for name, _ in admitted.values()]
        self._episodes = WorldEpisodes(self._policy_names, adapter.worlds.count, stats)
        self._has_ended = np.zeros(adapter.worlds.count, bool)
        self._is_resetting: Tensor | None = None
        """Which worlds will spend the next step on a reset."""
        self._policies = {}
        for name in dict.fromkeys(self._policy_names):
            codecs = {agent: codec for agent, (own, codec) in admitted.items() if own == name}
            arguments = models[name], normalizers.get(name), self._step.observations
            try:
                self._policies[name] = TensorPolicy(spec.layout.policies[name], codecs, *arguments)
            except (RuntimeError, TypeError) as error:
                raise FastPathError.of(error) from None

    @torch.no_grad()
    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        for policy in self._policies.values():
            policy.begin_batch()
        blocks = [self._block(self._step.observations, are_new=False)]
        self._places: list[tuple[int, int]] = []
        """For each step, the block that it acted on and the block that followed."""
        goal, outcomes, are_real = self._stats.env_steps + steps, [], []
        while (missing := goal - self._stats.env_steps) > 0:  # Resets may take up some steps.
            outcomes.append(self._run(blocks, math.ceil(missing / self._worlds.count)))
            are_real.append(self._count_episodes(outcomes[-1]))
        for policy in self._policies.values():
            policy.end_batch()
        return self._rollouts(blocks, np.concatenate(outcomes), np.concatenate(are_real))

    def _run(self, blocks: list[Block], steps: int) -> np.ndarray:
        """Returns, by step and by world, the two flags and then each agent's reward."""
        outcomes, infos = [], defaultdict[tuple[str, bool], Any](int)
        for _ in range(steps):
            self._places.append((len(blocks) - 1, len(blocks)))
            step = self._act_and_step(blocks[-1])
            if step.last_observations is not step.observations:
                blocks.append(self._block(step.last_observations, are_new=False))
            blocks.append(self._block(step.observations, are_new=True))
            numbers = step.terminated, step.truncated, *step.rewards.values()
            outcomes.append(torch.stack([each.float() for each in numbers], 1))
            for name, is_bool, sums in self._info_sums(step):
                infos[name, is_bool] += sums
        for (name, is_bool), sums in infos.items():
            total, count, last_total, last_count = sums.tolist()
            more = InfoSum(is_bool, total, int(count), last_total, int(last_count))
            self._stats.infos.add_sum(name, more)
        return torch.stack(outcomes).cpu().numpy()

    def _info_sums(self, step: WorldsStep) -> Iterator[tuple[str, bool, Tensor]]:
        """For each key, the fields of an InfoSum."""
        ended = step.terminated | step.truncated
        counted = torch.ones_like(ended) if self._is_resetting is None else ~self._is_resetting
        if self._worlds.resets_on_next_step:
            self._is_resetting = ended & counted
        convert = partial(torch.as_tensor, device=ended.device)
        for info in step.step_infos.values():
            for name, numbers, has in info_numbers(info, counted, ended, convert):
                values = torch.where(has, numbers.double(), 0)
                last = torch.where(ended, values, 0), (has & ended).double()
                sums = torch.stack([values, has.double(), *last]).sum(1)
                yield name, numbers.dtype == torch.bool, sums

    def finish_episodes(self, max_steps: int) -> tuple[dict[str, Rollout], bool]:
        return {}, True

    def _block(self, observations: ByAgent, *, are_new: bool) -> Block:
        policies = self._policies.items()
        return {name: {OBS: each.rows(observations, are_new=are_new)} for name, each in policies}

    def _act_and_step(self, block: Block) -> WorldsStep:
        actions, env = dict[Any, Any](), self._spec.experiment.env
        for name, policy in self._policies.items():
            columns, own = policy.act(block[name][OBS])
            block[name] |= columns
            actions |= own
        started = time.perf_counter()
        self._step = self._worlds.step(actions)
        self._stats.env_seconds += time.perf_counter() - started
        masks = (
            mask_in(None, info, self._spec.layout.mask_key) for info in self._step.infos.values()
        )
        if env.action_mask and any(each is not None for each in masks):
            raise EnvError(
                "An action_mask has come that the checks did not see, and sampling on the GPU "
                "applies none. Set env.action_mask to true or false."
            )
        return self._step

    def _rollouts(
        self, blocks: list[Block], outcomes: np.ndarray, is_real: np.ndarray
    ) -> dict[str, Rollout]:
        experiment, terminated = self._spec.experiment, outcomes[..., 0] != 0
        ended, rewards = outcomes[..., :2].max(axis=2) != 0, outcomes[..., 2:]
        terminated = ended.copy() if experiment.env.time_limit == "terminal" else terminated
        ended[-1] = True
        if kind := experiment.env.team_reward:
            team = rewards[..., list(map(experiment.learns, self._policy_names))]
            rewards = np.broadcast_to(getattr(team, kind)(2, keepdims=True), rewards.shape)
        if limit := experiment.rllib.environment.clip_rewards:
            rewards = rewards.clip(-limit, limit)

        worlds, times = np.nonzero(is_real.T)
        rollouts, places = {}, np.array(self._places)
        for name in self._policies:
            seats = np.flatnonzero(np.array(self._policy_names) == name)
            agent = np.arange(len(seats)).repeat(len(times))
            when, where = np.tile(times, len(seats)), np.tile(worlds, len(seats))
            rows, following = (places[when].T * len(seats) + agent) * self._worlds.count + where
            store = _joined([block[name] for block in blocks])
            is_cut = (ended & ~terminated)[when, where]
            columns = {
                OBS: np.zeros((len(rows), 0), np.float32),
                STORE_ROW: rows,
                LOGP: on_host(store.pop(LOGP))[rows],
                REWARDS: rewards[when, where, seats[agent]],
                TERMINATED: terminated[when, where],
                TRUNCATED: is_cut,
            }
            final_inputs = {OBS: columns[OBS][is_cut], STORE_ROW: following[is_cut]}
            rollouts[name] = Rollout(columns, final_inputs, store=store)
            self._stats.agent_steps += len(rows)
        return rollouts

    def _count_episodes(self, outcomes: np.ndarray) -> np.ndarray:
        """Returns which steps of which worlds were real, and not spent on a reset."""
        ended, rewards = outcomes[..., :2].max(axis=2) != 0, outcomes[..., 2:]
        is_real = np.ones_like(ended)
        for paid, has_ended, real in zip(rewards, ended, is_real, strict=True):
            real &= ~(self._has_ended & self._worlds.resets_on_next_step)
            self._has_ended = has_ended & real
            self._episodes.add(paid, real, self._has_ended)
            self._episodes.begin(self._has_ended)
        self._stats.env_steps += int(is_real.sum())
        return is_real


def _joined(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """A block that nobody acted on borrows the first one's actions, which are never read."""
    keys = OBS, ACTIONS, LOGITS, LOGP
    return {key: torch.cat([each.get(key, blocks[0][key]) for each in blocks]) for key in keys}
