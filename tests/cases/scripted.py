"""Environments that follow a script of joins, exits, skipped turns and late rewards.

An episode is a list of steps, the first being the reset. A step gives, for each agent, what it is
told (one of EVENTS) and its reward. Every observation is a number that no other one has.
"""

import itertools
import random

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete

from harness.envs import ArrayStep

AGENTS = ("a_0", "a_1", "a_2", "b_0", "b_1")
EVENTS = ("see", "skip", "terminate", "truncate", "see terminate", "see truncate")


def random_episodes(seed, *, anchored):
    """With `anchored`, one agent acts at every step, so that both samplers count steps alike."""
    rng = random.Random(seed)
    while True:
        steps = [
            {
                agent: (*rng.choices(EVENTS, (10, 5, 1, 1, 1, 1)), rng.choice((0, 0.5, -1, 2)))
                for agent in AGENTS
            }
            | ({AGENTS[0]: ("see", 1)} if anchored else {})
            for _ in range(rng.randint(2, 14))
        ]
        yield steps, rng.choice(("terminate", "truncate"))


class Scripted:
    possible_agents = AGENTS
    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = MultiDiscrete([2, 3])

    def __init__(self, episodes=None, seed=0, anchored=True, first_number=0, pays_late=True):
        scripts = (
            itertools.cycle(episodes) if episodes else random_episodes(seed, anchored=anchored)
        )
        self.episodes, self.numbers = scripts, itertools.count(first_number)
        self.log, self.pays_late = [], pays_late

    def reset(self, *, seed=None, options=None):
        self.steps, self.ending = next(self.episodes)
        self.now = 0
        seen = {a: self.observe() for a, (event, _) in self.steps[0].items() if event == "see"}
        self.log.append((seen, {}, {}, None))
        self.living = set(seen)
        return seen, {}

    def step(self, actions):
        self.now += 1
        script = self.steps[self.now]
        seen = {agent: self.observe() for agent, (event, _) in script.items() if "see" in event}
        rewards = {agent: reward for agent, (_, reward) in script.items() if reward}
        rewards = {a: reward for a, reward in rewards.items() if self.pays_late or a in self.living}
        over = self.ending if self.now == len(self.steps) - 1 else None
        terminated, truncated = (
            {agent: word in event for agent, (event, _) in script.items()}
            | {"__all__": over == word}
            for word in ("terminate", "truncate")
        )
        endings = {a: e.split()[-1] for a, (e, _) in script.items() if e not in ("see", "skip")}
        self.log.append((seen, rewards, endings, over))
        self.living = (self.living | seen.keys()) - endings.keys()
        return seen, rewards, terminated, truncated, {}

    def observe(self):
        number = next(self.numbers)
        return np.array([number / 1024, np.sin(number)], np.float32)


class ScriptedArrays(Scripted):
    """The same in the array protocol. A seat keeps its last observation until it gets another."""

    seats = AGENTS

    def reset_arrays(self, seed):
        self.rows = np.zeros((len(AGENTS), 2), np.float32)
        return self.stacked(self.reset()[0], {}, {}, {})

    def step_arrays(self, actions):
        return self.stacked(*self.step(actions)[:4])

    def stacked(self, seen, rewards, terminated, truncated):
        for agent, observation in seen.items():
            self.rows[AGENTS.index(agent)] = observation
        return ArrayStep(
            observations=self.rows,
            acting=np.array([agent in seen for agent in AGENTS]),
            rewards=np.array([rewards.get(agent, 0) for agent in AGENTS]),
            terminated=np.array([terminated.get(agent, False) for agent in AGENTS]),
            truncated=np.array([truncated.get(agent, False) for agent in AGENTS]),
            all_terminated=terminated.get("__all__", False),
            all_truncated=truncated.get("__all__", False),
        )


def number_of(observation):
    return round(float(observation[0]) * 1024)
