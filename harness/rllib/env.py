"""Presents our vector environment to RLlib's own samplers, as a MultiAgentEnv."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from harness.envs.adapters import ALL
from harness.envs.vector.dict_batch import DictEnvBatch, checked_reward
from harness.envs.vector.env import MAX_EMPTY_STEPS, MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.plan.trial import TrialSpec
from harness.rllib.names import alias, own_name, policy_of
from harness.sampling.rollout import LOGITS, Rollout
from harness.sampling.sampler import Sampler
from harness.spaces.actions import ActionCodec, unstack
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.structure import Space, children

TRIAL_SPEC = "harness/trial_spec"
"""The key in RLlib's `env_config`, which reaches every runner. The others are `env.args`."""
_COMMON = "__common__"
_POLICY_STACKS_AGENT = "agent0"
"""The id for which `episode.last_info_for()` and its like look when they are given none."""
ById = dict[Hashable, Any]


class AgentStep(NamedTuple):
    row: np.ndarray
    mask: np.ndarray | None
    step_type: int
    reward: float
    """To learn from: after any clipping and team reward."""
    own_reward: float
    observation: Any
    """The environment's own. It is kept only if there are callbacks."""
    action: Any
    """The one that led to this step, nested as RLlib has it."""
    info: dict[Any, Any]


Steps = dict[Hashable, AgentStep]


@dataclass
class History:
    """What an episode's agents saw, did and earned. RLlib's sampler is given encoded rows and the
    environment's rewards, so hooks get its observations from here, and the learner its rewards."""

    agents: dict[Hashable, list[AgentStep]] = field(default_factory=lambda: defaultdict(list))
    """By the id that RLlib knows."""
    infos: list[Mapping[Hashable, Any]] = field(default_factory=list)
    """All infos of the reset and of each step. RLlib keeps only those of agents that observe."""
    waiting_actions: dict[Hashable, Any] = field(default_factory=dict)
    """Those whose agent has not had its next step yet."""


def learned_rewards(rewards: np.ndarray, steps: Sequence[AgentStep]) -> np.ndarray:
    """The steps' rewards to learn from, plus what hooks have added to RLlib's `rewards`."""
    added = rewards - np.array([step.own_reward for step in steps], rewards.dtype)
    return added + np.array([step.reward for step in steps], rewards.dtype)


def masks_of(steps: Sequence[AgentStep]) -> np.ndarray | None:
    """A row of flags for each step, or None if no step has a mask."""
    example = next((step.mask for step in steps if step.mask is not None), None)
    if example is None:
        return None
    return np.array([np.ones_like(example) if each.mask is None else each.mask for each in steps])


class RLlibEnv(MultiAgentEnv):
    """One of RLlib's episodes is one real episode, with the environment's own ids and infos.

    RLlib refuses an id that comes back, so an agent's second appearance is `id#2`, and so on.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        spec: TrialSpec = config[TRIAL_SPEC]
        self._layout, self._policies = spec.layout, spec.layout.policies
        self._is_policy_stack = spec.experiment.framework == "tensorflow"
        self._has_hooks = bool(spec.experiment.rllib.callbacks.callbacks_class)
        # Of RLlib's stacks, only the Policy stack clips rewards before hooks see them.
        limit = self._is_policy_stack and spec.experiment.rllib.environment.clip_rewards
        self._shown_limit = limit or np.inf
        known = {
            alias(agent, name): policy
            for name, policy in self._policies.items()
            for agent in policy.agents or [f"{name}#"]
        }
        self.possible_agents = list(known)
        self.observation_spaces = {agent: policy.flat_space for agent, policy in known.items()}
        self.action_spaces = {agent: policy.actions.flat_space for agent, policy in known.items()}
        self._shapes = {name: policy.flat_space.shape for name, policy in self._policies.items()}

    def attach(self, vector_env: MultiAgentVectorEnv, seed: int | None) -> None:
        """Connect a real environment. The copies that RLlib makes to read spaces need none."""
        self._vector_env, self._seed, self._steps_unseen = vector_env, seed, 0
        self._ids: dict[tuple[str, int], tuple[Hashable, Hashable]] = {}
        """For each policy and slot, the agent's own id and the one that RLlib knows."""
        self._slots: dict[Hashable, tuple[str, int]] = {}
        self._held_back: Steps = {}
        self.last_terminated: dict[Hashable, bool] = {}
        """Each agent's flag in the last step."""

    def get_observation_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(self._layout, agent_id)].flat_space

    def get_action_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(self._layout, agent_id)].actions.flat_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """The real reset comes only now, so that on_episode_end finds the episode's last state."""
        steps: Steps = {}
        while not steps:  # An episode may end before any agent with a network has acted.
            self._begin_episode()
            self._vector_env.reset(0, self._seed)
            steps, is_over, self._seed = self._read(), False, None
            while not (steps or is_over):
                steps, is_over = self._advance({})
        self._record(steps)
        return {agent: step.row for agent, step in steps.items()}, self._infos(steps)

    def step(self, action_dict: Any) -> tuple[Any, Any, Any, Any, Any]:
        steps, is_over = self._advance(action_dict)
        while not (is_over or (steps and self._slots)):
            later, is_over = self._advance({})
            steps |= later
        steps, self._held_back = self._held_back | steps, {}
        joining = [agent for agent, step in steps.items() if step.step_type == FIRST]
        if not is_over and len(joining) == len(self._slots) and not self._is_policy_stack:
            # The RLModule stack would end the episode, as every agent that it knows is done.
            last = next(agent for agent, step in steps.items() if step.step_type > NEXT)
            self._held_back[last] = steps.pop(last)
        self._record(steps)
        acted = {agent: step for agent, step in steps.items() if step.step_type != FIRST}
        terminated = {agent: step.step_type == TERMINATED for agent, step in acted.items()}
        truncated = {agent: step.step_type == TRUNCATED for agent, step in acted.items()}
        is_terminated, self.last_terminated = is_over and all(terminated.values()), terminated
        return (
            {agent: step.row for agent, step in steps.items()},
            {agent: step.own_reward for agent, step in acted.items()},
            terminated | {ALL: is_terminated},
            truncated | {ALL: is_over and not is_terminated},
            self._infos(steps),
        )

    def _begin_episode(self) -> None:
        self.history = History()
        self._appearances: Counter[Hashable] = Counter()
        # By its own id, what the environment has given an agent since its last time step.
        self._observations: ById = {}
        self._earned: dict[Hashable, float] = defaultdict(float)
        self._last_infos: ById = {}

    def _record(self, steps: Steps) -> None:
        for agent, step in steps.items():
            self.history.agents[agent].append(step)
        infos = self._vector_env.env_batch.last_infos(0)
        unclaimed = {key: infos[key] for key in self._last_infos if key in infos and key != ALL}
        self.history.infos.append(unclaimed | self._infos(steps))

    def _advance(self, actions: ById) -> tuple[Steps, bool]:
        """Take a real step. Also returns whether the episode is over."""
        by_policy = {}
        for name, policy in self._policies.items():
            if acting := [agent for agent in actions if self._slots[agent][0] == name]:
                rows = np.array([actions[agent] for agent in acting]).reshape(len(acting), -1)
                slots = np.array([self._slots[agent][1] for agent in acting])
                by_policy[name] = Actions(slots, rows.astype(policy.actions.dtype))
                if self._has_hooks:
                    nested = _as_in_rllib(policy.actions, rows)
                    self.history.waiting_actions.update(zip(acting, nested, strict=True))
        self._steps_unseen = 0 if by_policy else self._steps_unseen + 1
        if self._steps_unseen > MAX_EMPTY_STEPS:
            raise EnvError(f"No agent with a network has acted in {MAX_EMPTY_STEPS:,} steps.")
        is_over = bool(self._vector_env.step([0], by_policy))
        return self._read(), is_over

    def _read(self) -> Steps:
        batch, steps = self._vector_env.env_batch, {}
        if self._has_hooks and isinstance(batch, DictEnvBatch):
            given = batch.last_steps[0]
            seen = {agent: each for agent, each in given.observations.items() if each is not None}
            self._observations |= _copied(seen)
            for agent, reward in given.rewards.items():
                self._earned[agent] += checked_reward(reward, f"Agent {agent}")
        self._last_infos.update(batch.last_infos(0))
        for name, timesteps in self._vector_env.poll().items():
            for index, slot in enumerate(timesteps.slots.tolist()):
                if timesteps.step_types[index] == FIRST:
                    self._add_agent(name, slot)
                agent = self._ids[name, slot][1]
                steps[agent] = self._agent_step(name, timesteps, index)
                if steps[agent].step_type > NEXT:
                    del self._ids[name, slot], self._slots[agent]
        return steps

    def _agent_step(self, policy: str, timesteps: TimeSteps, index: int) -> AgentStep:
        batch, slot = self._vector_env.env_batch, int(timesteps.slots[index])
        step_type, reward = int(timesteps.step_types[index]), float(timesteps.rewards[index])
        own_id, agent = self._ids[policy, slot]
        own_reward, observation = reward, None
        if self._has_hooks and isinstance(batch, DictEnvBatch):
            earned, limit = self._earned.pop(own_id, 0.0), self._shown_limit
            own_reward, observation = min(max(earned, -limit), limit), self._observations[own_id]
        elif self._has_hooks:
            observation = batch.agent_in_slot(policy, slot)[1]
        # An agent's last time step may come later than the info that it ended with.
        infos, last = batch.last_infos(0), self._last_infos.pop(own_id, None)
        info: dict[Any, Any] = {}
        for part in (infos.get(ALL), last if step_type > NEXT else infos.get(own_id)):
            info.update(part if isinstance(part, Mapping) else {})
        return AgentStep(
            row=timesteps.observations[index].reshape(self._shapes[policy]),
            mask=timesteps.extras[MASK][index] if MASK in timesteps.extras else None,
            step_type=step_type,
            reward=reward,
            own_reward=own_reward,
            observation=observation,
            action=self.history.waiting_actions.pop(agent, None),
            info=info,
        )

    def _add_agent(self, policy: str, slot: int) -> None:
        agent = own_id = self._vector_env.env_batch.agent_in_slot(policy, slot)[0]
        self._appearances[own_id] += 1
        if (count := self._appearances[own_id]) > 1:
            agent = alias(f"{own_id}#{count}", policy)
        elif self._is_policy_stack and self._layout.is_single_agent:
            agent = alias(_POLICY_STACKS_AGENT, policy)
        self._ids[policy, slot], self._slots[agent] = (own_id, agent), (policy, slot)

    def _infos(self, steps: Steps) -> ById:
        infos: ById = {agent: step.info for agent, step in steps.items()}
        common = self._vector_env.env_batch.last_infos(0).get(_COMMON)
        return infos if common is None else infos | {_COMMON: common}


def _copied(value: Any) -> Any:
    """An environment may write over its arrays. This takes a third of deepcopy's time."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _as_in_rllib(codec: ActionCodec, rows: np.ndarray) -> list[Any]:
    """Flat actions as RLlib records them: nested as the space is, and not yet scaled or clipped."""
    parts = iter(codec.parts())

    def nested(space: Space) -> Any:
        if fields := {key: nested(child) for key, child in children(space).items()}:
            return fields if isinstance(space, spaces.Dict) else tuple(fields.values())
        part = next(parts)
        values = rows[:, part.columns].astype(np.int64 if part.is_discrete else np.float32)
        return values.reshape(len(rows), *part.shape)

    return unstack(nested(codec.space))


class RLlibSampler(Sampler):
    """RLlib's own sampling loop, for users' connectors and episode callbacks."""

    def __init__(
        self,
        rllib_envs: Sequence[RLlibEnv],
        envs: Sequence[MultiAgentVectorEnv],
        seeds: Sequence[int],
    ) -> None:
        self._episode_stats, self._layout = envs[0].episode_stats, envs[0].layout
        self._masked: set[str] = set()
        """The policies that have had a mask. Their batches keep that column."""
        for rllib_env, env, seed in zip(rllib_envs, envs, seeds, strict=True):
            rllib_env.attach(env, seed)

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        stats = self._episode_stats
        env_steps, agent_steps = stats.env_steps, stats.agent_steps
        by_id, taken = self.run_rllib(steps, whole_episodes)
        rollouts = {own_name(self._layout, key): each for key, each in by_id.items()}
        # RLlib may have stepped the environments once more than it has handed over.
        stats.env_steps = env_steps + taken
        stats.agent_steps = agent_steps + sum(map(len, rollouts.values()))
        return {name: self._with_masks(name, each) for name, each in rollouts.items()}

    @abstractmethod
    def run_rllib(self, steps: int, whole_episodes: bool) -> tuple[dict[str, Rollout], int]:
        """Sample about so many environment steps. Gives rollouts by RLlib's ids, and the count."""

    def _with_masks(self, name: str, rollout: Rollout) -> Rollout:
        """The masks that the actions were drawn under, which the logits still show."""
        logits = rollout.columns.get(LOGITS)
        if logits is None or logits.shape[1] != self._layout.policies[name].actions.logits:
            return rollout
        allowed = logits != MASKED_LOGIT
        if not allowed.all():
            self._masked.add(name)
        return rollout.with_columns({MASK: allowed}) if name in self._masked else rollout
