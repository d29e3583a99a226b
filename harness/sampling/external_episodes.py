"""Episodes that are stepped from outside: the caller reports a step, and gets the actions."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.vector.dict_batch import DictEnvBatch, check_common_reward, checked_reward
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.errors import EnvError
from harness.models.actor import Actor
from harness.sampling.collector import Collector
from harness.sampling.rollout import Rollout
from harness.spaces.masks import mask_in, read_masks, refuse_other_masks


class _ReportedEnv(EnvAdapter):
    """Stands in for an external environment, and returns the step that the caller reported."""

    reported: DictStep

    def reset(self, seed: int | None) -> DictStep:
        return self.reported

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        return self.reported


class ExternalEpisodes:
    """Each slot holds one episode at a time. A policy makes one forward pass for all slots."""

    def __init__(
        self,
        layout: EnvLayout,
        experiment: Experiment,
        actors: Mapping[str, Actor],
        normalizers: dict[str, Normalizer],
        slots: int,
        *,
        greedy: Collection[str] = (),
        episode_stats: EpisodeStats | None = None,
    ) -> None:
        """Training passes `episode_stats`, and the experience is then kept for `flush`."""
        self.layout, self._is_learning = layout, episode_stats is not None
        self._envs = [_ReportedEnv(None) for _ in range(slots)]
        self._vector_env = MultiAgentVectorEnv(
            self._envs,
            replace(layout, fixed={}),
            experiment,
            episode_stats=episode_stats,
            normalizers=normalizers,
        )
        self._collector = Collector(
            self._vector_env, actors, experiment, greedy=greedy, record=self._is_learning
        )
        self._running: set[int] = set()
        self._is_lenient = experiment.env.is_lenient

    def policy_of(self, agent: Agent) -> str:
        name = self.layout.mapping.policy_of(agent)
        if name in self.layout.fixed:
            raise EnvError(f"Agent {agent} belongs to {name}, a fixed policy with no network.")
        return name

    def check(self, given: DictStep, is_first: bool | None = None) -> DictStep:
        """Raise what `step` would, but before anything has changed. Returns the step to take.

        A part of `given` that the caller left out is None. With `is_first`, which says whether it
        begins an episode, an input that the policy always had in training must be there.
        """
        step = DictStep(*(part or {} for part in given))
        for agent, reward in step.rewards.items():
            if checked_reward(reward, f"Agent {agent}") and agent != ALL:
                self.layout.mapping.policy_of(agent)
        if self._is_learning and not self._is_lenient:
            check_common_reward(step.rewards)
        ended = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        for agent, observation in step.observations.items():
            policy, who = self.layout.policies[self.policy_of(agent)], f"Agent {agent}"
            policy.env_observations.encode([observation], lambda _: who)  # noqa: B023
            if policy.agent_ids:
                policy.id_index(agent)
            if policy.agent_actions and policy.agents and str(agent) not in policy.agents:
                raise EnvError(
                    f"{who} was not seen before training, and its policy's agents have unlike "
                    "action bounds, so its own are not known. Declare it in possible_agents."
                )
            if ended & {agent, ALL}:
                continue
            needs_rewards = policy.previous_reward and self.layout.needs_rewards
            if needs_rewards and is_first is False and given.rewards is None:
                raise EnvError("The policy reads its previous reward. Pass the rewards too.")
            if policy.masked is not False:
                self._check_mask(policy, agent, given, is_first)
        return step

    def is_first(self, slot: int) -> bool:
        """Whether the next step in a slot begins an episode."""
        return slot not in self._running

    def step(self, steps: Mapping[int, DictStep]) -> dict[int, dict[Agent, Any]]:
        """Take a reported step for each of some slots, and return the agents' actions by slot."""
        self._report(steps)
        self._collector.observe()
        actions = self._collector.act(np.ones(len(self._envs), bool))
        self._vector_env.record_actions(actions)
        if not self._is_learning:
            self._vector_env.episode_stats.drain()
        return cast(DictEnvBatch, self._vector_env.env_batch).decoded(steps, actions)

    def abandon(self, slot: int) -> None:
        """Truncate an episode. Its steps are learned from, but its return is not reported."""
        episodes = self._vector_env.episode_stats.episodes
        count = len(episodes)
        env, is_terminal = self._vector_env, self._vector_env.truncation_is_terminal
        env.truncation_is_terminal = False  # This is no time limit of the task.
        self.step({slot: DictStep({}, truncated={ALL: True})})
        env.truncation_is_terminal = is_terminal
        del episodes[count:]

    def flush(self) -> dict[str, Rollout]:
        return self._collector.flush()

    def _check_mask(
        self, policy: PolicySpaces, agent: Agent, given: DictStep, is_first: bool | None
    ) -> None:
        key, info = self.layout.mask_key, (given.infos or {}).get(agent)
        if (mask := mask_in(given.observations[agent], info, key)) is not None:
            read_masks([mask], np.ones(1, bool), policy.actions, lambda _: f"Agent {agent}")
            return
        need = self.layout.masks_in_infos.get("first" if is_first else "later")
        is_missing = (need == "always" and policy.masked) or (need and given.infos is None)
        if is_first is not None and is_missing:
            raise EnvError(
                f"Agent {agent}: the policy was trained with masks, and has been given none. Pass "
                f"the infos too, as in infos={{{agent!r}: {{{key!r}: MASK}}}}."
            )
        if self._is_learning and not self._is_lenient:
            refuse_other_masks(info, key, f"Agent {agent}")

    def _report(self, steps: Mapping[int, DictStep]) -> None:
        """Step the slots whose episode is running, and start an episode in the others."""
        running = [slot for slot in steps if slot in self._running]
        for slot, step in steps.items():
            rewards = step.rewards.items()
            ours = {a: r for a, r in rewards if a != ALL and r and self._has_network(a)}
            self._envs[slot].reported = step._replace(rewards=ours)
        self._running.difference_update(self._vector_env.step(running, {}, is_idle=False))
        for slot, step in steps.items():
            if slot not in running and not (step.terminated.get(ALL) or step.truncated.get(ALL)):
                self._vector_env.reset(slot)
                self._running.add(slot)

    def _has_network(self, agent: Agent) -> bool:
        layout = self.layout
        return not layout.fixed or layout.mapping.policy_of(agent) in layout.policies
