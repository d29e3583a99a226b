"""Episodes that are stepped from outside: a step comes in, and its agents' actions go out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.spec import EnvLayout
from harness.envs.vector.dict_batch import checked_reward
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer
from harness.errors import EnvError
from harness.sampling.actor import Actor
from harness.sampling.rollout import Columns
from harness.sampling.rollout_buffer import RolloutBuffer
from harness.spaces.masks import mask_in, read_masks


class _Line(EnvAdapter):
    """Stands for an environment, and answers with the step that it was handed."""

    handed: DictStep

    def reset(self, seed: int | None) -> DictStep:
        return self.handed

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        return self.handed


class ExternalEpisodes:
    """Each line carries one episode at a time. A policy makes one forward pass for all lines."""

    def __init__(
        self,
        layout: EnvLayout,
        experiment: Experiment,
        actors: Mapping[str, Actor],
        normalizers: dict[str, Normalizer],
        lines: int,
        *,
        explore: bool,
        episode_stats: EpisodeStats | None = None,
    ) -> None:
        """With a `episode_stats`, experience is kept for `cut`."""
        self.layout, self._is_learning = layout, episode_stats is not None
        self._lines = [_Line(None) for _ in range(lines)]
        self._vector_env = MultiAgentVectorEnv(
            self._lines,
            replace(layout, fixed={}),
            experiment,
            episode_stats=episode_stats,
            normalizers=normalizers,
        )
        self._tracks = {
            name: RolloutBuffer(
                actor, experiment.settings_of(name), explore=explore, record=self._is_learning
            )
            for name, actor in actors.items()
        }
        self._in_use: set[int] = set()

    def policy_of(self, agent: Agent) -> str:
        name = self.layout.mapping.policy_of(agent)
        if name in self.layout.fixed:
            raise EnvError(f"Agent {agent} belongs to {name}, a fixed policy with no network.")
        return name

    def check(self, step: DictStep) -> None:
        """Raise what `answer` would, but before anything has changed."""
        for agent, reward in step.rewards.items():
            if agent != ALL and checked_reward(reward, f"Agent {agent}"):
                self.layout.mapping.policy_of(agent)
        ended = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        for agent, observation in step.observations.items():
            policy, who = self.layout.policies[self.policy_of(agent)], f"Agent {agent}"
            policy.observations.encode([observation], lambda _: who)  # noqa: B023
            mask = mask_in(observation, step.infos.get(agent))
            if policy.masked and mask is not None and not ended & {agent, ALL}:
                read_masks([mask], np.ones(1, bool), policy.actions, lambda _: who)  # noqa: B023

    def answer(self, steps: Mapping[int, DictStep]) -> dict[int, dict[Agent, Any]]:
        vector_env, going = self._vector_env, [line for line in steps if line in self._in_use]
        for line, step in steps.items():
            rewards = {a: r for a, r in step.rewards.items() if a != ALL and r and self._is_ours(a)}
            self._lines[line].handed = step._replace(rewards=rewards)
        self._in_use.difference_update(vector_env.step(going, {}, is_idle=False))
        for line, step in steps.items():
            if line not in going and not (step.terminated.get(ALL) or step.truncated.get(ALL)):
                vector_env.reset(line)
                self._in_use.add(line)
        everyone = np.ones(len(self._lines), bool)
        answers: dict[int, dict[Agent, Any]] = {line: {} for line in steps}
        for name, timesteps in vector_env.poll().items():
            self._tracks[name].receive(timesteps)
            if orders := self._tracks[name].advance(everyone):
                vector_env.record_actions({name: orders})
                homes = dict(zip(timesteps.slots.tolist(), timesteps.envs.tolist(), strict=True))
                actions = self.layout.policies[name].actions.decode(orders.actions)
                for slot, action in zip(orders.slots.tolist(), actions, strict=True):
                    answers[homes[slot]][vector_env.env_batch.agent_in_slot(name, slot)[0]] = action
        if not self._is_learning:
            vector_env.episode_stats.drain()
        return answers

    def abandon(self, line: int) -> None:
        """Truncate an episode. What was learnt in it counts, but its partial return does not."""
        episodes = self._vector_env.episode_stats.episodes
        count = len(episodes)
        self.answer({line: DictStep({}, truncated={ALL: True})})
        del episodes[count:]

    def cut(self) -> dict[str, Columns]:
        cuts = {name: track.cut(len(self._lines)) for name, track in self._tracks.items()}
        return {name: columns for name, columns in cuts.items() if columns is not None}

    def _is_ours(self, agent: Agent) -> bool:
        return not self.layout.fixed or self.layout.mapping.policy_of(agent) in self._tracks
