"""Turns the steps of array-protocol environments into TimeSteps, with no loop over agents."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, ArrayStep, EnvAdapter
from harness.envs.layout import AgentValidator, EnvLayout
from harness.envs.vector.batch import EnvBatch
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
        self.policies, codecs = zip(*(validator.admit(s, adapter) for s in self.seats), strict=True)
        own = {name: each for name, each in layout.all_policies.items() if name in self.policies}
        self.observations, self.actions = own[self.policies[0]].env_observations, codecs[0]
        if any(each.space != self.actions.space for each in set(codecs)) or any(
            each.env_observations.space != self.observations.space for each in own.values()
        ):
            raise EnvError("All seats of an array environment must have the same spaces.")
        self.names = list(own)
        self.is_policy_seat = np.equal.outer(self.policies, self.names).astype(np.float64)
        alike: dict[Any, dict[str, np.ndarray]] = defaultdict(dict)
        groups = np.array([batched_as[name] for name in self.policies])
        for name, each in own.items():
            group = batched_as[name]
            alike[each.env_observations.encoding, each.keeps_bytes][group] = groups == group
        self.encoded_alike = [(sum(each.values()) != 0, each) for each in alike.values()]
        """For each encoding, its seats, and those of each policy or group that has it."""
        self.alive = np.zeros((envs, len(self.seats)), bool)
        self.pending_rewards = np.zeros(self.alive.shape)


class ArrayEnvBatch(EnvBatch):
    """Its slots are fixed: `slot = seat * number of environments + env`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._count, self._seatings = len(self.adapters), dict[int, _Seating]()
        self._metrics: dict[int, Mapping[str, float]] = defaultdict(dict)
        self._last_observations: dict[int, tuple[Any, int]] = {}
        """For each environment, stacked observations and the row at which its seats begin."""

    def reset(self, env: int, seed: int | None) -> None:
        adapter, self._episodes[env] = self.adapters[env], self.stats.new_episode()
        step = self._checked(adapter.env.reset_arrays, seed)
        seats = list(adapter.env.seats)
        same = next((each for each in self._seatings.values() if each.seats == seats), None)
        self._seatings[env] = same or _Seating(adapter, self.layout, self._count, self._batched_as)
        self._add_timesteps(self._seatings[env], [env], [step])

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        groups: dict[_Seating, list[int]] = defaultdict(list)
        for env in envs:
            groups[self._seatings[env]].append(env)
        codec, seats = self._seatings[envs[0]].actions, max(len(each.seats) for each in groups)
        dtype = np.result_type(codec.dtype, *(each.actions for each in actions_by_policy.values()))
        actions = np.zeros((seats * self._count, codec.width), dtype)
        for slots, rows in actions_by_policy.values():
            actions[slots] = rows
        by_seat, done_envs = actions.reshape(seats, self._count, -1), []
        for seating, members in groups.items():
            steps = []
            for env in members:
                adapter, episode = self.adapters[env], self._episodes[env]
                decoded = seating.actions.decode_stacked(by_seat[: len(seating.seats), env])
                steps.append(step := self._checked(adapter.env.step_arrays, decoded))
                episode.length += 1
                self.stats.longest = max(self.stats.longest, episode.length)
                if step.all_terminated or step.all_truncated:
                    self.stats.add_episode(episode, is_outdated=adapter.is_outdated)
                    done_envs.append(env)
            self._add_timesteps(seating, members, steps)
        return done_envs

    def agent_at(self, policy: str, slot: int) -> Agent:
        agent: Agent = self._seatings[slot % self._count].seats[slot // self._count]
        return agent

    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        seat, env = divmod(slot, self._count)
        seating, (observations, first) = self._seatings[env], self._last_observations[env]
        return seating.seats[seat], seating.observations.unstacked(observations, first + seat)

    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        codec: ActionCodec = self._seatings[slot % self._count].actions
        return codec

    def last_infos(self, env: int) -> Mapping[Agent, Any]:
        return {ALL: self._metrics[env]}

    def agent_count(self, env: int, policies: Collection[str]) -> int:
        seating = self._seatings[env]
        counts = zip(seating.names, seating.alive[env] @ seating.is_policy_seat, strict=True)
        return sum(int(count) for name, count in counts if name in policies)

    def _checked(self, call: Any, argument: Any) -> ArrayStep:
        if not isinstance(step := self.timed(call, argument), ArrayStep):
            raise EnvError(f"{call.__name__}() returned {step!r:.60}, not an ArrayStep.")
        return step

    def _add_timesteps(self, seating: _Seating, envs: list[int], steps: list[ArrayStep]) -> None:
        """Turn the steps of several environments into TimeSteps, all at once."""
        count, env_ids = len(seating.seats), np.array(envs)
        times = np.array([self._episodes[env].length for env in envs])

        def describe(indices: np.ndarray, row: int) -> str:
            env, seat = divmod(indices[row], count)
            return f"Agent {seating.seats[seat]}, step {times[env]}"

        rewards, terminated, truncated, acting = _columns(steps, count, times)
        if np.count_nonzero(np.isfinite(rewards)) < rewards.size:
            culprits = np.flatnonzero(~np.isfinite(rewards))
            raise EnvError(f"{describe(culprits, 0)}: reward is NaN or infinite.")
        endings = np.array([[each.all_terminated, each.all_truncated] for each in steps], bool)
        terminated |= ~truncated & endings[:, :1]
        ended, alive = terminated | truncated | endings[:, 1:], seating.alive[env_ids]
        acting &= ~ended
        step_types = np.where(alive, NEXT, FIRST)
        step_types[ended], step_types[terminated] = TRUNCATED, TERMINATED
        has_timestep = acting | (ended & alive)
        pending = seating.pending_rewards[env_ids] + rewards * alive
        seating.pending_rewards[env_ids] = pending * ~has_timestep
        seating.alive[env_ids] = (alive | acting) & ~ended
        try:
            observations = seating.observations.join([each.observations for each in steps], count)
        except ValueError as error:
            raise EnvError(f"Step {times[0]}: {error}.") from None
        for row, (env, step) in enumerate(zip(envs, steps, strict=True)):
            self._last_observations[env] = observations, row * count
            self._count_step(env, step, rewards[row])
            self._settle_late(env, step, rewards[row], alive[row], ended[row], acting[row])

        key = self.layout.mask_key
        masks = [mask_in(each.observations, {MASK: each.action_mask}, key) for each in steps]
        has_masks = [mask is not None for mask in masks]
        for is_theirs, groups in seating.encoded_alike:
            if not len(indices := (has_timestep & is_theirs).ravel().nonzero()[0]):
                continue
            policy = self._policies[next(iter(groups))]
            encoded = policy.encode(observations, partial(describe, indices), indices)
            rows, seats = np.divmod(indices, count)
            slots = seats * self._count + env_ids[rows]
            numbers = slots, env_ids[rows], step_types.take(indices), pending.take(indices)
            for name, is_own in groups.items():
                own, chosen = TimeSteps(*numbers, *encoded), indices
                if len(groups) > 1:
                    if not len(picks := is_own[seats].nonzero()[0]):
                        continue
                    is_one_run = picks[-1] - picks[0] < len(picks)  # Then nothing is copied.
                    own = own.take(slice(picks[0], picks[-1] + 1) if is_one_run else picks)
                    chosen = indices[picks]
                if self.applies_masks(name, has_seen_one=any(has_masks)):
                    given, at = partial(_stacked_masks, seating, masks, chosen), chosen // count
                    facts = np.array(has_masks)[at], own.step_types, times[at]
                    allowed = self.mask_column(name, given, *facts, partial(describe, chosen))
                    own = TimeSteps(*own[:5], {**own.extras, MASK: allowed})
                self._queued[name].append(own)

    def _count_step(self, env: int, step: ArrayStep, rewards: np.ndarray) -> None:
        seating, episode = self._seatings[env], self._episodes[env]
        self._metrics[env] = step.metrics
        if not self.adapters[env].is_outdated:
            infos = episode.infos or self.stats.infos
            infos.add(step.metrics, step.all_terminated or step.all_truncated)
        totals = (rewards @ seating.is_policy_seat).tolist()
        for name, total in zip(seating.names, totals, strict=True):
            episode.returns[name] += total
        if self.side_of:
            paid = rewards @ np.eye(2)[list(map(self.side_of, seating.seats))]
            episode.side_returns = (paid + episode.side_returns).tolist()

    def _settle_late(
        self,
        env: int,
        step: ArrayStep,
        rewards: np.ndarray,
        alive: np.ndarray,
        ended: np.ndarray,
        acting: np.ndarray,
    ) -> None:
        """A seat's number stands for its agent."""
        late, time = self.late_rewards, self._episodes[env].length
        is_over = bool(step.all_terminated or step.all_truncated)
        if late.has_departures:
            for seat in (rewards * ~alive).nonzero()[0].tolist():
                late.pay(env, time, seat, rewards[seat], is_over=is_over)
            back = set(acting.nonzero()[0].tolist()) if late.wait else ()
            late.release(env, time, back, is_over=is_over)
        for seat in () if is_over else (ended & alive).nonzero()[0].tolist():
            if (policy := self._seatings[env].policies[seat]) in self.layout.policies:
                slot = seat * self._count + env
                late.depart(env, time, seat, policy, self._batched_as[policy], slot)


def _columns(steps: list[ArrayStep], seats: int, times: np.ndarray) -> list[np.ndarray]:
    """Rewards, then terminated, truncated and acting: each by environment, and then by seat."""
    shape = len(steps), seats
    columns = [np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape, bool)]
    for name, column in zip(("rewards", "terminated", "truncated", "acting"), columns, strict=True):
        for row, step in enumerate(steps):
            if (given := getattr(step, name)) is None:
                continue
            if (found := np.asarray(given).shape) != (seats,):
                raise EnvError(
                    f"Step {times[row]}: {name} has shape {found}, but there are {seats} seats."
                )
            column[row] = given
    return columns


def _stacked_masks(seating: _Seating, masks: list[Any], rows: np.ndarray) -> np.ndarray:
    shape = len(seating.seats), sum(seating.actions.discrete_sizes)
    kinds = (mask.dtype for mask in masks if isinstance(mask, np.ndarray))
    stacked = np.ones((len(masks), *shape), np.result_type(bool, *kinds))
    for row, mask in enumerate(masks):
        if isinstance(mask, np.ndarray) and (len(mask), mask[0].size) == shape:
            stacked[row] = mask.reshape(shape)
        elif mask is not None:
            raise MaskShapeError(f"action_mask must be an array of shape {shape}.")
    return stacked.reshape(-1, shape[1]).take(rows, axis=0)
