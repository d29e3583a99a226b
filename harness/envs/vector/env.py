"""A runner's copies of the environment, stepped together, in rows that a network can read."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from harness.config import Experiment
from harness.envs import factory
from harness.envs.adapters import Dialect, dialect_of
from harness.envs.array_api import ArrayEnv
from harness.envs.spec import Layout
from harness.envs.vector.array_batch import ArrayWorlds
from harness.envs.vector.dict_batch import DictWorlds
from harness.envs.vector.episode_stats import Tally
from harness.envs.vector.global_state import STATE, VIEW, PooledView, StateView
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.scripted_policy import FixedPolicy
from harness.envs.vector.timestep import FIRST, Arrivals, Orders, Worlds, grown
from harness.errors import EnvError

MOST_EMPTY_STEPS = 100_000


class Arena:
    """Fixed policies act in here, so what is outside sees only the policies with a network."""

    def __init__(
        self,
        dialects: Sequence[Dialect],
        layout: Layout,
        experiment: Experiment,
        *,
        tally: Tally | None = None,
        normalizers: dict[str, Normalizer] | None = None,
    ) -> None:
        self.layout, self.size = layout, len(dialects)
        self.tally = tally or Tally()
        self._dialects, self._normalizers = dialects, normalizers or {}
        self._reward_limit = experiment.rllib.environment.clip_rewards
        kind = ArrayWorlds if isinstance(dialects[0].env, ArrayEnv) else DictWorlds
        self.worlds: Worlds = kind(dialects, layout, self.tally)
        self._last_actions = {
            name: np.zeros((0, policy.actions.features), np.float32)
            for name, policy in layout.policies.items()
            if policy.previous_action
        }
        self._fixed = {
            name: FixedPolicy(name, experiment.blocks[name].fixed or "", policy, self.worlds)
            for name, policy in layout.fixed.items()
        }
        self._rng = np.random.default_rng()
        self._view: StateView | PooledView | None = None
        if any(policy.critic_inputs for policy in layout.policies.values()):
            self._view = (
                StateView(layout, dialects, self._normalizers.get(STATE))
                if layout.state
                else PooledView(layout, self.size)
            )
        self._ready: dict[str, list[Arrivals]] = defaultdict(list)
        self._empty_steps = 0

    def reset(self, env: int, seed: int | None = None) -> None:
        """Begin an episode in an environment that is new, or whose episode is over."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        self.worlds.reset(env, seed)
        if self._view:
            self._gather()

    def note(self, orders: dict[str, Orders]) -> None:
        """Count actions, and remember them for the next rows. `step` does it for its own."""
        for name, (slots, actions) in orders.items():
            self.tally.agent_steps += len(slots)
            if name in self._last_actions:
                last = self._last_actions[name] = grown(self._last_actions[name], slots.max() + 1)
                last[slots] = self.layout.policies[name].actions.as_features(actions)

    def step(
        self, envs: Sequence[int], orders: dict[str, Orders], *, is_idle: bool = True
    ) -> list[int]:
        """Advance those environments, and return the ones whose episode is over.

        `is_idle` says whether a step with no orders is one in which nobody acted.
        """
        self.note(orders)
        for name, policy in self._fixed.items():
            if order := policy.act(envs, self._rng):
                orders = orders | {name: order}
        self.tally.env_steps += len(envs)
        self._empty_steps = 0 if orders else self._empty_steps + is_idle
        if self._empty_steps > MOST_EMPTY_STEPS:
            raise EnvError(f"No agent has had an observation for {MOST_EMPTY_STEPS:,} steps.")
        over = self.worlds.step(envs, orders)
        if self._view:
            self._gather()  # The next reset would replace the state that these arrivals belong to.
        return over

    def take(self) -> dict[str, Arrivals]:
        """What has arrived since the last call, for each policy that has any."""
        self._gather()
        ready, self._ready = self._ready, defaultdict(list)
        return {name: Arrivals.join(parts) for name, parts in ready.items()}

    def close(self) -> None:
        for dialect in self._dialects:
            dialect.close()

    def _gather(self) -> None:
        arrived = self.worlds.take()
        for name in arrived.keys() - self._fixed.keys():
            arrived[name] = self._finished(name, arrived[name])
        views = self._view(arrived) if self._view and arrived else None
        for name, arrivals in arrived.items():
            if name in self._fixed:
                self._fixed[name].receive(arrivals)
                continue
            if views is not None and self.layout.policies[name].critic_inputs:
                arrivals = arrivals._replace(aids={**arrivals.aids, VIEW: views[arrivals.envs]})
            self._ready[name].append(arrivals)

    def _finished(self, name: str, arrivals: Arrivals) -> Arrivals:
        policy, rewards = self.layout.policies[name], arrivals.rewards
        if self._reward_limit:
            rewards = np.clip(rewards, -self._reward_limit, self._reward_limit)
        normalize = self._normalizers.get(name)
        parts = [normalize(arrivals.observations) if normalize else arrivals.observations]
        if policy.previous_action:
            has_acted = arrivals.kinds != FIRST
            parts.append(np.zeros((len(rewards), policy.actions.features), np.float32))
            parts[-1][has_acted] = self._last_actions[name][arrivals.slots[has_acted]]
        if policy.previous_reward:
            parts.append(rewards[:, None])
        rows = parts[0] if len(parts) == 1 else np.hstack(parts)
        return Arrivals(*arrivals[:3], rewards, rows, arrivals.aids)


def open_envs(
    experiment: Experiment, indices: Sequence[int], runner: int = 0, runners: int = 0
) -> list[Dialect]:
    """New copies of the environment, each told its place among the trial's."""
    configs = [factory.EnvConfig(experiment.env.args, runner, index, runners) for index in indices]
    return [dialect_of(factory.make(experiment.env, config)) for config in configs]


def normalizers_for(
    experiment: Experiment, layout: Layout, *, learning: bool
) -> dict[str, Normalizer]:
    if not experiment.env.normalize:
        return {}
    normalizers = {
        name: Normalizer(
            policy.observations.size, learning=learning and not experiment.is_frozen(name)
        )
        for name, policy in layout.policies.items()
    }
    if layout.state:
        normalizers[STATE] = Normalizer(layout.state.size, learning=learning)
    return normalizers
