"""Samples a batched environment whose tensors are on the GPU.

Observations, actions, logits and the global state stay there, in the rollout's store. The other
columns come to the host once for each batch, for the advantages, the returns and the checks.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.backends.torch.tensor_policy import TensorEncoder, TensorPolicy
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.batched.arrays import on_host
from harness.envs.batched.infos import info_numbers
from harness.envs.batched.worlds import ByAgent, WorldsStep
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.global_state import GLOBAL_STATE, STATE
from harness.envs.vector.info_sums import InfoSum
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.timestep import NEXT
from harness.envs.vector.world_batch import WorldBatch
from harness.errors import EnvError, FastPathError
from harness.plan.trial import TrialSpec
from harness.runners.gpu_acting import ModelOnGpu
from harness.sampling.rollout import (
    LOGP,
    OBS,
    REWARDS,
    STORE_ROW,
    TERMINATED,
    TRUNCATED,
    Columns,
    Rollout,
)
from harness.sampling.sampler import Sampler
from harness.spaces.masks import MASK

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
        self._batch = batch = WorldBatch([adapter], spec.layout, spec.experiment, stats, ())
        """The host's, for its count of episodes and its rules for masks. It takes no steps."""
        self._step = batch.reset_all(seed)
        seen, self._policies = self._step.observations, dict[str, TensorPolicy]()
        self._convert = partial(torch.as_tensor, device=next(iter(seen.values())).device)
        self._state_encoder = None
        try:
            for name in dict.fromkeys(batch.policy_names):
                parts = spec.network_of(name), models[name], normalizers.get(name)
                self._policies[name] = TensorPolicy(name, batch, *parts, self._step)
            if spec.layout.state:
                states = self._convert(self._worlds.states())
                self._state_encoder = TensorEncoder(
                    spec.layout.state, normalizers.get(STATE), states
                )
        except (RuntimeError, TypeError) as error:
            raise FastPathError.of(error) from None
        self._has_ended = np.zeros(adapter.worlds.count, bool)
        self._is_resetting = self._no_world = self._convert(self._has_ended.copy())
        """Which worlds will spend the next step on a reset."""
        self._blocks: list[Block] = []

    @torch.no_grad()
    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        self._blocks = self._blocks or [self._first_block(~self._no_world)]
        self._places: list[tuple[int, int]] = []
        """For each step, the block that it acted on and the block that followed."""
        goal, outcomes, times = self._stats.env_steps + steps, [], []
        while (missing := goal - self._stats.env_steps) > 0:  # Resets may take up some steps.
            try:
                outcomes.append(self._run(math.ceil(missing / self._worlds.count)))
            finally:  # A NaN observation gives NaN actions, which the environment may raise for.
                self._refuse_nan()
            times.append(self._count_episodes(outcomes[-1]))
        for encoder in filter(
            None, [self._state_encoder, *(p.encoder for p in self._policies.values())]
        ):
            encoder.hand_back()
        rollouts = self._rollouts(np.concatenate(outcomes), np.concatenate(times))
        del self._blocks[:-1]
        return rollouts

    def finish_episodes(self, max_steps: int) -> tuple[dict[str, Rollout], bool]:
        return {}, True

    def _refuse_nan(self) -> None:
        problem, worlds = "held NaN or infinity in this batch", self._worlds.count
        for policy in self._policies.values():
            if rows := policy.encoder.faulty_rows():
                agent, world = policy.agents[rows[0] // worlds], rows[0] % worlds
                raise EnvError(f"Agent {agent}, world {world}: an observation {problem}.")
        if self._state_encoder and (rows := self._state_encoder.faulty_rows()):
            raise EnvError(f"World {rows[0]}: state() {problem}.")

    def _run(self, steps: int) -> np.ndarray:
        """Returns, by step and by world, the two flags and then each agent's reward."""
        outcomes, infos = [], defaultdict[tuple[str, bool], Any](int)
        for _ in range(steps):
            is_stepping = ~self._is_resetting
            step = self._act_and_step(is_stepping)
            numbers = step.terminated, step.truncated, *step.rewards.values()
            outcomes.append(torch.stack([each.float() for each in numbers], 1))
            ended = step.terminated | step.truncated
            for info in step.step_infos.values():
                for name, given, has in info_numbers(info, is_stepping, ended, self._convert):
                    values = torch.where(has, given.double(), 0)
                    last = torch.where(ended, values, 0), (has & ended).double()
                    sums = torch.stack([values, has.double(), *last]).sum(1)
                    infos[name, given.dtype == torch.bool] += sums
        for (name, is_bool), sums in infos.items():
            total, count, last_total, last_count = sums.tolist()
            more = InfoSum(is_bool, total, int(count), last_total, int(last_count))
            self._stats.infos.add_sum(name, more)
        return torch.stack(outcomes).cpu().numpy()

    def _act_and_step(self, is_stepping: Tensor) -> WorldsStep:
        actions, blocks = dict[Any, Any](), self._blocks
        self._places.append((len(blocks) - 1, len(blocks)))
        for name, policy in self._policies.items():
            columns, own = policy.act(blocks[-1][name])
            blocks[-1][name] |= columns
            actions |= own
        self._step = step = self._batch.timed(self._worlds.step, actions)
        ended = step.terminated | step.truncated
        if self._worlds.resets_on_next_step:
            self._is_resetting = ended & is_stepping
        seen = step.last_observations, step.step_infos, step.last_states
        blocks.append(last := self._block(*seen, is_new=~self._no_world, goes_on=is_stepping))
        if step.last_observations is not step.observations:
            self._batch.require_masks_again(step)
            blocks.append(first := self._first_block(ended))
            for name, policy in self._policies.items():
                is_reset = policy.by_row(ended)[:, None]
                first[name] = {k: v.where(is_reset, last[name][k]) for k, v in first[name].items()}
        return self._step

    def _first_block(self, is_new: Tensor) -> Block:
        """After a reset. Only the rows of the worlds that are new mean anything."""
        step = self._step
        return self._block(step.observations, step.infos, None, is_new, self._no_world)

    def _block(
        self, observations: ByAgent, infos: ByAgent, states: Any, is_new: Tensor, goes_on: Tensor
    ) -> Block:
        policies, layout = self._policies.items(), self._spec.layout
        seen = {n: p.encoder(p.joined(observations), p.by_row(is_new)) for n, p in policies}
        block = {n: p.inputs(seen[n], infos, self._step.rewards, goes_on) for n, p in policies}
        if central := [name for name in block if layout.policies[name].critic_inputs]:
            state = self._global_state(seen, states, is_new)
            for name in central:
                block[name][GLOBAL_STATE] = self._policies[name].by_row(state)
        return block

    def _global_state(self, seen: dict[str, Tensor], states: Any, is_new: Tensor) -> Tensor:
        """As in envs/vector/global_state.py, but simpler, as a world's agents are all present."""
        if self._state_encoder:
            states = self._worlds.states() if states is None else states
            return self._state_encoder(self._convert(states), is_new)
        layout, worlds, parts = self._spec.layout, self._worlds.count, list[Tensor]()
        zeros = partial(torch.zeros, worlds, device=is_new.device)
        for name, spaces in layout.policies.items():
            if name not in seen:  # It has no agent in this stage.
                parts.append(zeros(0 if layout.is_fixed_team else spaces.observations.size + 1))
                continue
            agents, rows = self._policies[name].agents, seen[name].unflatten(0, (-1, worlds))
            if layout.is_fixed_team:
                parts += [rows[n] for n in np.argsort(list(map(str, agents))).tolist()]
            else:
                parts += [rows.mean(0), zeros(1) + math.log1p(len(agents))]
        return torch.cat(parts, 1)

    def _rollouts(self, outcomes: np.ndarray, times: np.ndarray) -> dict[str, Rollout]:
        experiment, names = self._spec.experiment, np.array(self._batch.policy_names)
        ended, rewards = outcomes[..., :2].max(axis=2) != 0, outcomes[..., 2:].astype(np.float64)
        terminated = (
            ended.copy() if experiment.env.time_limit == "terminal" else outcomes[..., 0] != 0
        )
        ended[-1] = True
        if kind := experiment.env.team_reward:
            team = rewards[..., list(map(experiment.learns, names))]
            rewards = np.broadcast_to(getattr(team, kind)(2, keepdims=True), rewards.shape)
        if limit := experiment.rllib.environment.clip_rewards:
            rewards = rewards.clip(-limit, limit)

        worlds, steps = np.nonzero(times.T >= 0)
        rollouts, places = {}, np.array(self._places)
        for name in self._policies:
            seats = np.flatnonzero(names == name)
            agent = np.arange(len(seats)).repeat(len(steps))
            when, where = np.tile(steps, len(seats)), np.tile(worlds, len(seats))
            rows, following = (places[when].T * len(seats) + agent) * self._worlds.count + where
            columns = {
                OBS: np.zeros((len(rows), 0), np.float32),
                STORE_ROW: rows,
                REWARDS: rewards[when, where, seats[agent]],
                TERMINATED: terminated[when, where],
                TRUNCATED: (is_cut := (ended & ~terminated)[when, where]),
            }
            final_inputs = {OBS: columns[OBS][is_cut], STORE_ROW: following[is_cut]}
            rollouts[name] = self._completed(name, columns, final_inputs, times[when, where])
            self._stats.agent_steps += len(rows)
        return rollouts

    def _completed(self, name: str, columns: Columns, final: Columns, times: np.ndarray) -> Rollout:
        """With what comes from the blocks. `times` are the rows' places in their episodes."""
        policy, rows = self._policies[name], columns[STORE_ROW]
        first, blocks = self._blocks[0][name], [each[name] for each in self._blocks]
        # Final observations have no action. Fill in dummy ones, so that columns have one length.
        store = {key: torch.cat([each.get(key, first[key]) for each in blocks]) for key in first}
        columns[LOGP], masks = on_host(store.pop(LOGP))[rows], store.pop(MASK)

        def who(row: int) -> str:
            agent, world = divmod(rows[row] % len(first[OBS]), self._worlds.count)
            return f"Agent {policy.agents[agent]}, world {world}, step {times[row]}"

        if self._batch.applies_masks(name, has_seen_one=False):
            given = on_host(masks)[rows]
            facts = given[:, 0] != 0, np.full(len(rows), NEXT), times
            columns[MASK] = self._batch.mask_column(name, lambda: given[:, 1:], *facts, who)
            final[MASK] = np.ones((len(final[OBS]), columns[MASK].shape[1]), bool)
        if not policy.state_keys:
            return Rollout(columns, final, store=store)
        numbers, is_start = (
            np.arange(len(rows)),
            np.roll(columns[TERMINATED] | columns[TRUNCATED], 1),
        )
        in_trajectory = numbers - np.maximum.accumulate(numbers * is_start)
        starts = numbers[
            in_trajectory % self._spec.experiment.settings_of(name).model.max_seq_len == 0
        ]
        first_rows = self._convert(rows[starts])
        states = [on_host(store.pop(key)[first_rows]) for key in policy.state_keys]
        return Rollout(columns, final, np.diff(starts, append=len(rows)), states, store)

    def _count_episodes(self, outcomes: np.ndarray) -> np.ndarray:
        """Returns each step's place in its world's episode, or -1 if it was spent on a reset."""
        ended, rewards = outcomes[..., :2].max(axis=2) != 0, outcomes[..., 2:]
        running, times = self._batch.running, []
        for paid, has_ended in zip(rewards, ended, strict=True):
            is_real = ~(self._has_ended & self._worlds.resets_on_next_step)
            times.append(np.where(is_real, running.lengths, -1))
            self._has_ended = has_ended & is_real
            running.add(paid, is_real, self._has_ended)
            running.begin(self._has_ended)
            self._stats.env_steps += int(is_real.sum())
        return np.array(times)
