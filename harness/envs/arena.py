"""A runner's copies of the environment, stepped together, in rows that a network can read."""

from collections.abc import Sequence

import numpy as np

from harness.config import Experiment
from harness.envs import sources
from harness.envs.array_worlds import ArrayWorlds
from harness.envs.arrivals import FIRST, Arrivals, Orders, Worlds, grown
from harness.envs.dialects import Dialect, dialect_of
from harness.envs.dict_worlds import DictWorlds
from harness.envs.layout import Layout
from harness.envs.normalizer import Normalizer
from harness.envs.protocol import ArrayEnv
from harness.envs.tally import Tally
from harness.errors import EnvError

MOST_EMPTY_STEPS = 100_000


class Arena:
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
        self._worlds: Worlds = kind(dialects, layout, self.tally)
        self._last_actions = {
            name: np.zeros((0, policy.actions.features), np.float32)
            for name, policy in layout.policies.items()
            if policy.previous_action
        }
        self._empty_steps = 0

    def reset(self, env: int, seed: int | None = None) -> None:
        """Begin an episode in an environment that is new, or whose episode is over."""
        self._worlds.reset(env, seed)

    def step(self, envs: Sequence[int], orders: dict[str, Orders]) -> list[int]:
        """Advance those environments, and return the ones whose episode is over."""
        for name, (slots, actions) in orders.items():
            self.tally.agent_steps += len(slots)
            if name in self._last_actions:
                last = self._last_actions[name] = grown(self._last_actions[name], slots.max() + 1)
                last[slots] = self.layout.policies[name].actions.as_features(actions)
        self.tally.env_steps += len(envs)
        self._empty_steps = 0 if orders else self._empty_steps + 1
        if self._empty_steps > MOST_EMPTY_STEPS:
            raise EnvError(f"No agent has had an observation for {MOST_EMPTY_STEPS:,} steps.")
        return self._worlds.step(envs, orders)

    def take(self) -> dict[str, Arrivals]:
        """What has arrived since the last call, for each policy that has any."""
        return {name: self._finished(name, each) for name, each in self._worlds.take().items()}

    def close(self) -> None:
        for dialect in self._dialects:
            dialect.close()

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
        return Arrivals(arrivals.slots, arrivals.envs, arrivals.kinds, rewards, rows)


def open_envs(
    experiment: Experiment, indices: Sequence[int], runner: int = 0, runners: int = 0
) -> list[Dialect]:
    """New copies of the environment, each told its place among the trial's."""
    configs = [sources.EnvConfig(experiment.env.args, runner, index, runners) for index in indices]
    return [dialect_of(sources.make(experiment.env, config)) for config in configs]


def normalizers_for(
    experiment: Experiment, layout: Layout, *, learning: bool
) -> dict[str, Normalizer]:
    policies = layout.policies if experiment.env.normalize else {}
    return {
        name: Normalizer(policy.observations.size, learning=learning)
        for name, policy in policies.items()
    }
