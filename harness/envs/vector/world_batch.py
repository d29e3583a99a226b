"""Turns the steps of a batched environment into TimeSteps, with no loop over worlds."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from harness.envs.adapters import Agent
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.batched.arrays import on_host
from harness.envs.batched.infos import info_numbers, marked_masks, masks_in
from harness.envs.batched.methods import is_gymnasiums_own
from harness.envs.batched.worlds import ByAgent, WorldsStep
from harness.envs.layout import AgentValidator
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.info_sums import InfoSum
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK


class WorldEpisodes:
    """The running episode of each world."""

    def __init__(self, policies: Sequence[str], worlds: int, stats: EpisodeStats) -> None:
        """`policies` has each agent's."""
        self.names, self._stats = list(dict.fromkeys(policies)), stats
        self._is_own = np.array([[own == name for name in self.names] for own in policies], float)
        self.returns, self.lengths = np.zeros((worlds, len(self.names))), np.zeros(worlds, int)

    def add(self, rewards: np.ndarray, is_stepping: np.ndarray, has_ended: np.ndarray) -> None:
        """`rewards` are by world and then by agent."""
        if not np.isfinite(rewards[is_stepping]).all():
            world = np.flatnonzero(~np.isfinite(rewards).all(axis=1) & is_stepping)[0]
            raise EnvError(
                f"World {world}, step {self.lengths[world] + 1}: a reward is not finite."
            )
        self.returns[is_stepping] += rewards[is_stepping] @ self._is_own
        self.lengths += is_stepping
        self._stats.longest = max(self._stats.longest, int(self.lengths.max()))
        ended = zip(self.lengths[has_ended].tolist(), self.returns[has_ended].tolist(), strict=True)
        for length, returns in ended:
            episode = Episode(length, dict(zip(self.names, returns, strict=True)))
            self._stats.add_episode(episode, is_outdated=False)

    def begin(self, worlds: np.ndarray) -> None:
        self.returns[worlds], self.lengths[worlds] = 0, 0


class WorldBatch(EnvBatch):
    """Each world is an environment, and all step at once: `slot = agent * worlds + world`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._adapter = adapter = cast(OneWorldAdapter, self.adapters[0])
        self._worlds, self._may_check_resets = adapter.worlds, not is_gymnasiums_own(adapter.env)
        self._agents, self._count = adapter.worlds.agents, adapter.worlds.count
        assert self.layout.worlds
        self._worlds.begin_training(
            self.layout.worlds.autoreset, reads_state=bool(self.layout.state)
        )
        admitted = map(partial(AgentValidator(self.layout).admit, adapter=adapter), self._agents)
        self.policy_names, self.codecs = zip(*admitted, strict=True)
        self._groups = [self._batched_as[name] for name in self.policy_names]
        self.running = WorldEpisodes(self.policy_names, self._count, self.stats)
        self._has_ended = np.zeros(self._count, bool)
        self._last: WorldsStep | None = None
        self._last_states: Any = None
        self._masked_at_first: list[Agent] = []

    def reset_all(self, seed: int | None) -> WorldsStep:
        step: WorldsStep = self.timed(self._worlds.reset, seed)
        self._masked_at_first = [a for a in self._agents if self._has_masks(step, a)]
        return step

    def reset(self, env: int, seed: int | None) -> None:
        """The first call resets every world, and a later one all those that have just ended."""
        if self._last is None:
            self._last = self.reset_all(seed)
            self._begin(np.arange(self._count))
        elif self._has_ended[env]:
            self._last_states = None
            self.require_masks_again(self._last)
            self._begin(np.flatnonzero(self._has_ended))
            self._has_ended[:] = False

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        step = self._last = self.timed(self._worlds.step, self._decoded(actions_by_policy))
        self._last_states = step.last_states
        is_stepping, restarted = ~self._has_ended, np.flatnonzero(self._has_ended)
        self.stats.env_steps -= len(restarted)
        terminated, truncated = on_host((step.terminated, step.truncated))
        self._has_ended = (terminated | truncated) & is_stepping
        rewards = np.stack(list(on_host(step.rewards).values()), axis=1, dtype=np.float64)
        self.running.add(rewards, is_stepping, self._has_ended)
        for info in step.step_infos.values():
            for name, numbers, has in info_numbers(info, is_stepping, self._has_ended, on_host):
                counted, last = numbers[has], numbers[has & self._has_ended]
                sums = float(counted.sum()), len(counted), float(last.sum()), len(last)
                self.stats.infos.add_sum(name, InfoSum(numbers.dtype == bool, *sums))
        step_types = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, NEXT))
        stepped = np.flatnonzero(is_stepping)
        self._add(stepped, step_types, rewards, step.last_observations, step.step_infos)
        if not self._worlds.resets_on_next_step:
            return list(np.flatnonzero(self._has_ended).tolist())
        self._begin(restarted)
        return []

    def states(self) -> Any:
        """Each world's state, as of its latest time step."""
        return on_host(self._worlds.states() if self._last_states is None else self._last_states)

    def agent_at(self, policy: str, slot: int) -> Agent:
        return self._agents[slot // self._count]

    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        number, world = divmod(slot, self._count)
        agent, codec = self._agents[number], self._policies[policy].env_observations
        return agent, codec.unstacked(self._observations[agent], world)

    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        codec: ActionCodec = self.codecs[slot // self._count]
        return codec

    def episode_return(self, env: int, policies: Collection[str]) -> float:
        returns = zip(self.running.names, self.running.returns[env].tolist(), strict=True)
        return sum(value for name, value in returns if name in policies)

    def agent_count(self, env: int, policies: Collection[str]) -> int:
        return sum(name in policies for name in self.policy_names)

    def _decoded(self, actions_by_policy: dict[str, Actions]) -> ByAgent:
        decoded = {}
        for number, (agent, codec) in enumerate(zip(self._agents, self.codecs, strict=True)):
            chosen = actions_by_policy.get(self._groups[number])
            dtype = chosen.actions.dtype if chosen else codec.dtype
            rows = np.zeros((self._count, codec.width), dtype)
            is_masked = self._groups[number] in self._masked
            if is_masked and self._may_check_resets and self._has_ended.any():
                assert self._last  # A world may check its action even in the step that resets it.
                rows[:] = self._adapter.random_rows(agent, self._last)
            if chosen:
                is_own = chosen.slots // self._count == number
                rows[chosen.slots[is_own] % self._count] = chosen.actions[is_own]
            decoded[agent] = codec.decode_stacked(rows)
        return decoded

    def _begin(self, worlds: np.ndarray) -> None:
        assert self._last
        self.running.begin(worlds)
        rewards = np.zeros((self._count, len(self._agents)))
        step_types = np.full(self._count, FIRST)
        self._add(worlds, step_types, rewards, self._last.observations, self._last.infos)

    def _has_masks(self, step: WorldsStep, agent: Agent) -> bool:
        observations, info = step.observations[agent], step.infos.get(agent)
        return marked_masks(observations, info, self.layout.mask_key)[0] is not None

    def require_masks_again(self, step: WorldsStep) -> None:
        for agent in self._masked_at_first if self._worlds.uses_reset_at else ():
            is_masked = self._groups[self._agents.index(agent)] in self._masked
            if is_masked and not self._has_masks(step, agent):
                raise EnvError(
                    f"reset() gives agent {agent} an action_mask in its info, and reset_at() gives "
                    "none. Return (observations, info) from both, or put the mask in the "
                    "observation."
                )

    def _add(
        self,
        worlds: np.ndarray,
        step_types: np.ndarray,
        rewards: np.ndarray,
        observations: ByAgent,
        infos: ByAgent,
    ) -> None:
        if not len(worlds):
            return
        self._observations, step_types = on_host(observations), step_types[worlds]
        for number, (agent, name) in enumerate(zip(self._agents, self._groups, strict=True)):
            who, own = partial(self._describe, agent, worlds), self._observations[agent]
            rows, extras = self._policies[name].encode(own, who, worlds)
            found = masks_in(own, infos.get(agent), self.layout.mask_key, self._count)
            if self.applies_masks(name, has_seen_one=bool(found)):
                masks, has_mask = found or (np.zeros((self._count, 0)), np.zeros(self._count, bool))
                facts = has_mask[worlds], step_types, self.running.lengths[worlds]
                extras[MASK] = self.mask_column(
                    name, partial(masks.__getitem__, worlds), *facts, who
                )
            slots, paid = number * self._count + worlds, rewards[worlds, number]
            self._queued[name].append(TimeSteps(slots, worlds, step_types, paid, rows, extras))

    def _describe(self, agent: Agent, worlds: np.ndarray, row: int) -> str:
        return f"Agent {agent}, world {worlds[row]}, step {self.running.lengths[worlds[row]]}"
