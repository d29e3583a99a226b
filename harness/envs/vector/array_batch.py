"""Turns the steps of array-protocol environments into TimeSteps, with no loop over agents."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, EnvAdapter
from harness.envs.array_api import ArrayStep
from harness.envs.layout import AgentValidator, EnvLayout
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.late_rewards import LateRewards
from harness.envs.vector.mask_reader import MaskReader
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, MaskShapeError, mask_in


class _Seating:
    """The seats that some of the copies have. Others may be in another stage of a curriculum."""

    def __init__(
        self, adapter: EnvAdapter, layout: EnvLayout, envs: int, batched_as: Mapping[str, str]
    ) -> None:
        self.seats, validator = list(adapter.env.seats), AgentValidator(layout)
        admitted = [validator.admit(seat, adapter) for seat in self.seats]
        self.policies = [name for name, _ in admitted]
        names = np.array(self.policies)
        self.by_policy = {name: names == name for name in layout.all_policies if name in names}
        groups = np.array([batched_as[name] for name in names])
        self.by_group = {name: groups == name for name in layout.all_policies if name in groups}
        self.policy_seats = np.array(list(self.by_policy.values()), np.float64).T
        first, *others = (layout.all_policies[name] for name in self.by_policy)
        self.observations, self.actions = first.env_observations, admitted[0][1]
        if any(other.env_observations.space != self.observations.space for other in others) or any(
            each.space != self.actions.space for each in {codec for _, codec in admitted}
        ):
            raise EnvError("All seats of an array environment must have the same spaces.")
        self.alive = np.zeros((envs, len(self.seats)), bool)
        self.pending_rewards = np.zeros(self.alive.shape)


class ArrayEnvBatch:
    """An EnvBatch whose slots are fixed: `slot = seat * number of environments + env`."""

    side_of: Callable[[Agent], int] | None = None

    def __init__(
        self,
        adapters: Sequence[EnvAdapter],
        layout: EnvLayout,
        episode_stats: EpisodeStats,
        batched_as: Mapping[str, str],
        late_rewards: LateRewards,
    ) -> None:
        self._batched_as, self._late_rewards = batched_as, late_rewards
        self._adapters, self._layout, self._episode_stats = adapters, layout, episode_stats
        self._mask_readers = {
            name: MaskReader(name, each, episode_stats)
            for name, each in layout.all_policies.items()
        }
        self._seatings: dict[int, _Seating] = {}
        self._episodes = [Episode() for _ in adapters]
        self._metrics: list[Mapping[str, float]] = [{} for _ in adapters]
        self._timesteps: dict[str, list[TimeSteps]] = defaultdict(list)
        self._last_observations: dict[int, tuple[Any, int]] = {}
        """For each environment, stacked observations and the row at which its seats begin."""

    def reset(self, env: int, seed: int | None) -> None:
        adapter, self._episodes[env] = self._adapters[env], self._episode_stats.new_episode()
        step = self._timed(adapter.env.reset_arrays, seed)
        seats = list(adapter.env.seats)
        same = next((each for each in self._seatings.values() if each.seats == seats), None)
        seating = self._seatings[env] = same or _Seating(
            adapter, self._layout, len(self._adapters), self._batched_as
        )
        self._add_timesteps(seating, [env], [step])

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        groups: dict[_Seating, list[int]] = defaultdict(list)
        for env in envs:
            groups[self._seatings[env]].append(env)
        codec, seats = self._seatings[envs[0]].actions, max(len(each.seats) for each in groups)
        dtype = np.result_type(codec.dtype, *(each.actions for each in actions_by_policy.values()))
        actions = np.zeros((seats * len(self._adapters), codec.width), dtype)
        for slots, rows in actions_by_policy.values():
            actions[slots] = rows
        by_seat, done_envs = actions.reshape(seats, len(self._adapters), -1), []
        for seating, members in groups.items():
            steps = []
            for env in members:
                adapter, episode = self._adapters[env], self._episodes[env]
                decoded = seating.actions.decode_stacked(by_seat[: len(seating.seats), env])
                steps.append(self._timed(adapter.env.step_arrays, decoded))
                self._episode_stats.count_step(episode)
                if steps[-1].all_terminated or steps[-1].all_truncated:
                    self._episode_stats.add_episode(episode, is_outdated=adapter.is_outdated)
                    done_envs.append(env)
            self._add_timesteps(seating, members, steps)
        return done_envs

    def poll(self) -> dict[str, TimeSteps]:
        timesteps, self._timesteps = self._timesteps, defaultdict(list)
        return {name: TimeSteps.join(parts) for name, parts in timesteps.items()}

    def agent_in_slot(self, policy: str, slot: int) -> tuple[str, Any]:
        seat, env = divmod(slot, len(self._adapters))
        seating, (observations, first) = self._seatings[env], self._last_observations[env]
        return seating.seats[seat], seating.observations.unstacked(observations, first + seat)

    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        return self._seatings[slot % len(self._adapters)].actions

    def last_infos(self, env: int) -> Mapping[Agent, Any]:
        return {ALL: self._metrics[env]}

    def release(self) -> None:
        """The observations were copied as they were joined."""

    def episode_return(self, env: int, policies: Collection[str]) -> float:
        return self._episodes[env].score(policies)

    def agent_count(self, env: int, policies: Collection[str]) -> int:
        seating = self._seatings[env]
        own = (is_own for name, is_own in seating.by_policy.items() if name in policies)
        return sum(int(seating.alive[env, is_own].sum()) for is_own in own)

    def _timed(self, call: Any, argument: Any) -> ArrayStep:
        started = time.perf_counter()
        step = call(argument)
        self._episode_stats.env_seconds += time.perf_counter() - started
        if not isinstance(step, ArrayStep):
            raise EnvError(f"{call.__name__}() returned {step!r:.60}, not an ArrayStep.")
        return step

    def _add_timesteps(self, seating: _Seating, envs: list[int], steps: list[ArrayStep]) -> None:
        """Turn the steps of several environments into TimeSteps, all at once."""
        count, column = len(seating.seats), partial(self._column, envs, steps)
        rewards = column("rewards", 0.0)
        terminated, truncated = column("terminated", False), column("truncated", False)
        if not np.isfinite(rewards).all():
            culprits = np.flatnonzero(~np.isfinite(rewards))
            raise EnvError(f"{self._describe_agent(envs, culprits, 0)}: reward is NaN or infinite.")
        for env, step in zip(envs, steps, strict=True):
            self._metrics[env] = step.metrics
            if not self._adapters[env].is_outdated:
                infos = self._episodes[env].infos or self._episode_stats.infos
                infos.add(step.metrics, step.all_terminated or step.all_truncated)
        if self.side_of:
            on_side = np.eye(2)[list(map(self.side_of, seating.seats))]
            for env, paid in zip(envs, rewards @ on_side, strict=True):
                episode = self._episodes[env]
                episode.side_returns = (paid + episode.side_returns).tolist()
        alive = seating.alive[envs]
        pending = seating.pending_rewards[envs] + rewards * alive

        terminated |= ~truncated & np.array([[step.all_terminated] for step in steps], bool)
        ended = terminated | truncated | np.array([[step.all_truncated] for step in steps], bool)
        acting = column("acting", True) & ~ended
        step_types = np.select([terminated, ended, alive], [TERMINATED, TRUNCATED, NEXT], FIRST)
        has_timestep = acting | (ended & alive)
        self._settle_late(seating, envs, steps, rewards * ~alive, ended & alive, acting)
        observations = self._stacked(envs, steps)
        self._last_observations |= {env: (observations, i * count) for i, env in enumerate(envs)}
        key = self._layout.mask_key
        masks = [mask_in(step.observations, {MASK: step.action_mask}, key) for step in steps]
        has_masks = any(mask is not None for mask in masks)
        for env, totals in zip(envs, (rewards @ seating.policy_seats).tolist(), strict=True):
            for name, total in zip(seating.by_policy, totals, strict=True):
                self._episodes[env].returns[name] += total
        for name, is_policy_seat in seating.by_group.items():
            chosen, mask_reader = has_timestep & is_policy_seat, self._mask_readers[name]
            if has_masks:
                mask_reader.notice()
            if len(indices := np.flatnonzero(chosen)):
                who = partial(self._describe_agent, envs, indices)
                policy = self._layout.all_policies[name]
                rows, extras = policy.encode_stacked(observations, indices, who)
                env_ids = np.array(envs)[indices // count]
                slots = indices % count * len(self._adapters) + env_ids
                step_rewards = pending[chosen]
                if mask_reader.is_on:
                    given = partial(_stacked_masks, seating, masks, indices)
                    extras[MASK] = mask_reader.read(given, acting[chosen], who)
                    if not policy.declares(key):
                        self._episode_stats.info_masks |= {
                            (self._episodes[env].length == 0, mask is not None)
                            for env, mask, row in zip(envs, masks, acting & chosen, strict=True)
                            if row.any()
                        }
                self._timesteps[name].append(
                    TimeSteps(slots, env_ids, step_types[chosen], step_rewards, rows, extras)
                )
        seating.pending_rewards[envs] = pending * ~has_timestep
        seating.alive[envs] = (alive | acting) & ~ended

    def _settle_late(
        self,
        seating: _Seating,
        envs: list[int],
        steps: list[ArrayStep],
        rewards: np.ndarray,
        is_leaving: np.ndarray,
        acting: np.ndarray,
    ) -> None:
        """`rewards` are those of the empty seats. A seat's number stands for its agent."""
        late = self._late_rewards
        is_over = [bool(step.all_terminated or step.all_truncated) for step in steps]
        times = [self._episodes[env].length for env in envs]
        for row, seat in np.argwhere(rewards).tolist():
            late.pay(envs[row], times[row], seat, rewards[row, seat], is_over=is_over[row])
        for row, env in enumerate(envs):
            back = set(np.flatnonzero(acting[row]).tolist()) if late.wait else ()
            late.release(env, times[row], back, is_over=is_over[row])
        for row, seat in np.argwhere(is_leaving).tolist():
            if not is_over[row] and (policy := seating.policies[seat]) in self._layout.policies:
                slot = seat * len(self._adapters) + envs[row]
                late.depart(envs[row], times[row], seat, policy, self._batched_as[policy], slot)

    def _stacked(self, envs: list[int], steps: list[ArrayStep]) -> Any:
        seating = self._seatings[envs[0]]
        try:
            return seating.observations.join([s.observations for s in steps], len(seating.seats))
        except ValueError as error:
            raise EnvError(f"Step {self._episodes[envs[0]].length}: {error}.") from None

    def _column(
        self, envs: list[int], steps: list[ArrayStep], name: str, default: float
    ) -> np.ndarray:
        seats = len(self._seatings[envs[0]].seats)
        column = np.full((len(steps), seats), default)
        for row, step in enumerate(steps):
            if (given := getattr(step, name)) is None:
                continue
            if np.shape(given) != (seats,):
                raise EnvError(
                    f"Step {self._episodes[envs[row]].length}: {name} has shape "
                    f"{np.shape(given)}, but there are {seats} seats."
                )
            column[row] = given
        return column

    def _describe_agent(self, envs: list[int], indices: np.ndarray, row: int) -> str:
        seats = self._seatings[envs[0]].seats
        env, seat = divmod(indices[row], len(seats))
        return f"Agent {seats[seat]}, step {self._episodes[envs[env]].length}"


def _stacked_masks(seating: _Seating, masks: list[Any], rows: np.ndarray) -> np.ndarray:
    shape = len(seating.seats), sum(seating.actions.discrete_sizes)
    kinds = (mask.dtype for mask in masks if isinstance(mask, np.ndarray))
    stacked = np.ones((len(masks), *shape), np.result_type(bool, *kinds))
    for row, mask in enumerate(masks):
        if isinstance(mask, np.ndarray) and (len(mask), mask[0].size) == shape:
            stacked[row] = mask.reshape(shape)
        elif mask is not None:
            raise MaskShapeError(f"action_mask must be an array of shape {shape}.")
    return stacked.reshape(-1, shape[1])[rows]
