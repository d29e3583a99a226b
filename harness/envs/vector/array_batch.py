"""Turns the steps of array-protocol environments into TimeSteps, with no loop over agents."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.envs.adapters import EnvAdapter
from harness.envs.array_api import ArrayEnv, ArrayStep
from harness.envs.spec import AgentValidator, EnvLayout
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.masks import MASK, MaskShapeError, mask_in, read_masks


class ArrayEnvBatch:
    """An EnvBatch whose slots are fixed: `slot = env * len(seats) + seat`."""

    def __init__(
        self, adapters: Sequence[EnvAdapter], layout: EnvLayout, episode_stats: EpisodeStats
    ) -> None:
        self._envs: list[ArrayEnv] = [adapter.env for adapter in adapters]
        self._episode_stats = episode_stats
        self._seats = list(self._envs[0].seats)
        if any(list(env.seats) != self._seats for env in self._envs):
            raise EnvError("Every copy of an array environment must have the same seats.")
        validator = AgentValidator(layout)
        seat_policies = np.array([validator.policy_for(seat, adapters[0]) for seat in self._seats])
        self._policy_seats = {
            name: seat_policies == name for name in layout.all_policies if name in seat_policies
        }
        self._masked = {name for name, policy in layout.all_policies.items() if policy.masked}
        first, *others = (layout.all_policies[name] for name in self._policy_seats)
        for other in others:
            same = other.observations.space == first.observations.space
            if not same or other.actions.space != first.actions.space:
                raise EnvError("All seats of an array environment must have the same spaces.")
        self._observations, self._actions = first.observations, first.actions
        self._alive = np.zeros((len(adapters), len(self._seats)), bool)
        self._pending_rewards = np.zeros(self._alive.shape)
        self._episodes = [Episode() for _ in adapters]
        self._timesteps: dict[str, list[TimeSteps]] = defaultdict(list)
        self._last_observations: dict[int, tuple[Any, int]] = {}
        """For each environment, stacked observations and the row at which its seats begin."""

    def reset(self, env: int, seed: int | None) -> None:
        self._episodes[env] = Episode()
        self._add_timesteps([env], [self._timed(self._envs[env].reset_arrays, seed)])

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        actions = np.zeros((self._alive.size, self._actions.width), self._actions.dtype)
        for slots, rows in actions_by_policy.values():
            actions[slots] = rows
        by_env = actions.reshape(*self._alive.shape, -1)
        steps, done_envs = [], []
        for env in envs:
            decoded = self._actions.decode_stacked(by_env[env])
            steps.append(self._timed(self._envs[env].step_arrays, decoded))
            self._episodes[env].length += 1
            if steps[-1].all_terminated or steps[-1].all_truncated:
                self._episode_stats.episodes.append(self._episodes[env])
                done_envs.append(env)
        self._add_timesteps(list(envs), steps)
        return done_envs

    def poll(self) -> dict[str, TimeSteps]:
        timesteps, self._timesteps = self._timesteps, defaultdict(list)
        return {name: TimeSteps.join(parts) for name, parts in timesteps.items()}

    def agent_in_slot(self, policy: str, slot: int) -> tuple[str, Any]:
        env, seat = divmod(slot, len(self._seats))
        observations, first = self._last_observations[env]
        return self._seats[seat], self._observations.unstacked(observations, first + seat)

    def episode_return(self, env: int) -> float:
        return self._episodes[env].total

    def agent_count(self, env: int) -> int:
        return int(self._alive[env].sum())

    def _timed(self, call: Any, argument: Any) -> ArrayStep:
        started = time.perf_counter()
        step = call(argument)
        self._episode_stats.env_seconds += time.perf_counter() - started
        if not isinstance(step, ArrayStep):
            raise EnvError(f"{call.__name__}() returned {step!r:.60}, not an ArrayStep.")
        return step

    def _add_timesteps(self, envs: list[int], steps: list[ArrayStep]) -> None:
        """Turn the steps of several environments into TimeSteps, all at once."""
        rewards = self._column(envs, steps, "rewards", 0.0)
        terminated = self._column(envs, steps, "terminated", False)
        truncated = self._column(envs, steps, "truncated", False)
        if not np.isfinite(rewards).all():
            culprits = np.flatnonzero(~np.isfinite(rewards))
            raise EnvError(f"{self._describe_agent(envs, culprits, 0)}: reward is NaN or infinite.")
        for step in steps:
            self._episode_stats.add_info(step.metrics)
        alive = self._alive[envs]
        self._episode_stats.uncredited_rewards += int(np.count_nonzero(rewards[~alive]))
        pending = self._pending_rewards[envs] + rewards * alive

        terminated |= ~truncated & np.array([[step.all_terminated] for step in steps], bool)
        ended = terminated | truncated | np.array([[step.all_truncated] for step in steps], bool)
        acting = self._column(envs, steps, "acting", True) & ~ended
        step_types = np.select([terminated, ended, alive], [TERMINATED, TRUNCATED, NEXT], FIRST)
        has_timestep = acting | (ended & alive)
        observations = self._stacked(envs, steps)
        self._last_observations |= {
            env: (observations, row * len(self._seats)) for row, env in enumerate(envs)
        }
        masks = [mask_in(step.observations, {MASK: step.action_mask}) for step in steps]
        if any(mask is not None for mask in masks):
            self._episode_stats.masks_seen.update(self._policy_seats)
        for name, is_policy_seat in self._policy_seats.items():
            for env, total in zip(envs, (rewards @ is_policy_seat).tolist(), strict=True):
                self._episodes[env].returns[name] += total
            chosen = has_timestep & is_policy_seat
            if len(indices := np.flatnonzero(chosen)):
                who = partial(self._describe_agent, envs, indices)
                rows = self._observations.encode_stacked(observations, indices, who)
                env_ids = np.array(envs)[indices // len(self._seats)]
                slots = env_ids * len(self._seats) + indices % len(self._seats)
                step_rewards = pending[chosen].astype(np.float32)
                extras = {}
                if name in self._masked:
                    given = self._stacked_masks(name, masks)[indices]
                    extras[MASK] = read_masks(given, acting[chosen], self._actions, who)
                self._timesteps[name].append(
                    TimeSteps(slots, env_ids, step_types[chosen], step_rewards, rows, extras)
                )
        self._pending_rewards[envs] = pending * ~has_timestep
        self._alive[envs] = (alive | acting) & ~ended

    def _stacked(self, envs: list[int], steps: list[ArrayStep]) -> Any:
        try:
            return self._observations.join([step.observations for step in steps], len(self._seats))
        except ValueError as error:
            raise EnvError(f"Step {self._episodes[envs[0]].length}: {error}.") from None

    def _stacked_masks(self, policy: str, masks: list[Any]) -> np.ndarray:
        shape = len(self._seats), sum(self._actions.discrete_sizes)
        stacked = np.ones((len(masks), *shape), bool)
        for row, mask in enumerate(masks):
            if isinstance(mask, np.ndarray) and (len(mask), mask[0].size) == shape:
                stacked[row] = mask.reshape(shape)
            elif mask is not None:
                error = MaskShapeError(f"action_mask must be an array of shape {shape}.")
                error.policy = policy
                raise error
        return stacked.reshape(-1, shape[1])

    def _column(
        self, envs: list[int], steps: list[ArrayStep], name: str, default: float
    ) -> np.ndarray:
        column = np.full((len(steps), len(self._seats)), default)
        for row, step in enumerate(steps):
            if (given := getattr(step, name)) is None:
                continue
            if np.shape(given) != (len(self._seats),):
                raise EnvError(
                    f"Step {self._episodes[envs[row]].length}: {name} has shape "
                    f"{np.shape(given)}, but there are {len(self._seats)} seats."
                )
            column[row] = given
        return column

    def _describe_agent(self, envs: list[int], indices: np.ndarray, row: int) -> str:
        env, seat = divmod(indices[row], len(self._seats))
        return f"Agent {self._seats[seat]}, step {self._episodes[envs[env]].length}"
