"""One small game, told in each API. Its arguments set its spaces, sizes, masks and turns.

It raises on an action that is masked or out of bounds, and keeps its own account of the rewards.
"""

import itertools
import pickle

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

from harness.envs import ArrayStep, Repeated

STEPS = 7


def action_space(shape, size):
    """`shape` is "box", a number of options, or the parts of a `multi`, `tuple` or `dict`."""
    if shape == "box":
        return Box(size, 3 * size, (2,), np.float64)
    if isinstance(shape, int):
        return Discrete(shape, start=1)
    ((kind, parts),) = shape.items()
    if kind == "multi":
        return MultiDiscrete(parts)
    if kind == "tuple":
        return Tuple([action_space(part, size) for part in parts])
    return Dict([(key, action_space(part, size)) for key, part in parts])


def nested_mask(space, rng):
    """As Gymnasium's `sample` takes it."""
    if isinstance(space, Dict):
        return {key: nested_mask(part, rng) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(nested_mask(part, rng) for part in space)
    if isinstance(space, MultiDiscrete):
        return tuple(nested_mask(Discrete(n), rng) for n in space.nvec)
    if isinstance(space, Discrete):
        return (rng.permutation(space.n) < rng.integers(1, space.n)).astype(np.int8)
    return None


def leaves(mask):
    if isinstance(mask, dict | tuple):
        return [leaf for part in values(mask) for leaf in leaves(part)]
    return [] if mask is None else [mask]


def values(parts):
    return parts.values() if isinstance(parts, dict) else parts


def is_allowed(space, action, mask):
    if isinstance(space, Dict):
        return all(is_allowed(space[key], action[key], mask[key]) for key in space)
    if isinstance(space, Tuple):
        return all(map(is_allowed, space, action, mask))
    if isinstance(space, MultiDiscrete):
        return all(flags[pick] for pick, flags in zip(action, mask, strict=True))
    return mask[action - space.start] if isinstance(space, Discrete) else action in space


class Game:
    """With RLlib's API. Agent n is done after 3 + 2n steps, or with the episode."""

    def __init__(self, config):
        self.options = {
            "agents": 1,
            "turns": "together",
            "delay": 0,
            "size": 1.0,
            "offset": 0.0,
            "actions": 2,
            "form": "flat",
            "place": "action_mask",
            "has_list": False,
            "log": None,
            "first_number": 0,
            "empties": False,
        } | dict(config.items())
        self.possible_agents = [f"p{n}" for n in range(self.options["agents"])]
        reading = Box(0, np.inf, (2,), np.float64)
        fields = {"reading": reading, "number": Box(0, np.inf, (1,))}
        if self.options["has_list"]:
            fields["others"] = Repeated(reading, 3)
        self.seen_space = Dict(list(fields.items()))
        self.acted_space = action_space(self.options["actions"], self.options["size"])
        self.observation_spaces = dict.fromkeys(self.possible_agents, self.seen_space)
        self.action_spaces = dict.fromkeys(self.possible_agents, self.acted_space)
        self.numbers = itertools.count(self.options["first_number"])
        self.owed = {}
        """By the number of each observation that was acted on, the reward for that action."""
        self.rng = np.random.default_rng(0)
        if self.options["place"] == "method":
            self.action_masks = self.mask_of

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.now, self.living, self.masks = 0, list(self.possible_agents), {}
        self.asked, self.last_number, self.due = {}, {}, {}
        observations, infos = self.ask()
        self.note("reset", observations, infos, {})
        return observations, infos

    def step(self, actions):
        assert actions.keys() == self.asked.keys()
        for agent, action in actions.items():
            assert is_allowed(self.acted_space, action, self.masks[agent]), "a masked action"
            self.last_number[agent] = self.asked[agent]
            self.owed[self.asked[agent]] = 0.0
        self.now += 1
        is_over = self.now == STEPS
        paid = self.living + [a for a, due in self.due.items() if due == self.now]
        rewards = {a: float(self.rng.integers(1, 9)) * self.options["size"] for a in paid}
        for agent in rewards.keys() & self.last_number.keys():
            self.owed[self.last_number[agent]] += rewards[agent]
        leaving = [a for a in self.living[:-1] if self.now == 3 + 2 * int(a[1:])]
        terminated = {a: is_over or a in leaving for a in self.living}
        self.due |= {a: min(self.now + self.options["delay"], STEPS) for a in leaving}
        self.living = [a for a in self.living if not terminated[a]]
        observations, infos = self.ask()
        step = observations, rewards, terminated | {"__all__": is_over}, {}, infos
        self.note("step", actions, step, self.masks)
        return step

    def ask(self):
        acting, turns = self.living, self.options["turns"]
        if acting and turns == "in turn":
            acting = [acting[self.now % len(acting)]]
        elif acting and turns == "at random":
            acting = [a for a in acting[:-1] if self.rng.random() < 0.6 or not self.now] + acting[
                -1:
            ]
        self.masks |= {agent: nested_mask(self.acted_space, self.rng) for agent in acting}
        self.asked = {agent: next(self.numbers) for agent in acting}
        infos = {agent: {} for agent in acting}
        if self.options["place"] != "method" and acting and leaves(self.masks[acting[0]]):
            infos = {agent: {self.options["place"]: self.mask_of(agent)} for agent in acting}
        return {agent: self.observation(self.asked[agent]) for agent in acting}, infos

    def observation(self, number):
        def reading():
            return self.options["offset"] + self.options["size"] * self.rng.random(2)

        seen = {"reading": reading(), "number": np.array([number], np.float32)}
        if self.options["has_list"]:
            seen["others"] = [reading() for _ in range(self.rng.integers(4))]
        return seen

    def mask_of(self, agent):
        mask, form = self.masks[agent], self.options["form"]
        if form == "nested" or not leaves(mask):
            return mask if leaves(mask) else None
        return np.concatenate(leaves(mask)) if form == "flat" else tuple(leaves(mask))

    def note(self, kind, *parts):
        if self.options["log"]:
            masks = {agent: {"action_mask": self.mask_of(agent)} for agent in self.asked}
            with open(self.options["log"], "ab") as file:
                pickle.dump((kind, *parts[:2], masks), file)


class Single(gymnasium.Env):
    def __init__(self, config):
        self.game = Game(config)
        self.observation_space, self.action_space = self.game.seen_space, self.game.acted_space
        if config["place"] == "method":
            self.action_masks = lambda: self.game.mask_of("p0")

    def reset(self, *, seed=None, options=None):
        observations, infos = self.game.reset(seed=seed)
        self.seen = observations["p0"]
        return self.seen, infos["p0"]

    def step(self, action):
        observations, rewards, terminated, _, infos = self.game.step({"p0": action})
        self.seen = observations.get("p0", self.seen)
        return self.seen, rewards["p0"], terminated["p0"], False, infos.get("p0", {})


class _PettingZoo:
    metadata = {"name": "generated"}

    def __init__(self, config):
        self.game = Game(config)
        self.possible_agents = self.game.possible_agents
        if config["place"] == "method":
            self.action_masks = self.game.mask_of

    def observation_space(self, agent):
        return self.game.seen_space

    def action_space(self, agent):
        return self.game.acted_space


class Parallel(_PettingZoo, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.game.reset(seed=seed)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self.game.step(actions)
        del terminated["__all__"]
        self.agents = self.game.living
        return observations, rewards, terminated, truncated, infos


class TurnBased(_PettingZoo, AECEnv):
    """With `empties`, an agent that is done is taken out at once, and gets no last turn."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.seen = dict.fromkeys(self.agents, self.game.observation(0))
        self.infos = {agent: {} for agent in self.agents}
        self.show(*self.game.reset(seed=seed))

    def observe(self, agent):
        return self.seen[agent]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        observations, rewards, terminated, _, infos = self.game.step({agent: action})
        self._cumulative_rewards[agent] = 0.0
        self.rewards = {each: rewards.get(each, 0.0) for each in self.agents}
        self._accumulate_rewards()
        self.terminations |= {each: terminated[each] for each in self.agents}
        self.show(observations, infos)
        if self.game.options["empties"]:
            self.agents = list(self.game.living)
        else:
            self._deads_step_first()

    def show(self, observations, infos):
        self.seen |= observations
        self.infos |= infos
        self.agent_selection = next(iter(observations), self.agents[0])


class Arrays:
    def __init__(self, config):
        self.game = game = Game(config)
        self.seats = game.possible_agents
        self.observation_space, self.action_space = game.seen_space, game.acted_space

    def reset_arrays(self, seed):
        self.seen = dict.fromkeys(self.seats, self.game.observation(0))
        return self.stacked(self.game.reset(seed=seed)[0], {}, {})

    def step_arrays(self, actions):
        def row(part, seat):
            if isinstance(part, dict):
                return {key: row(each, seat) for key, each in part.items()}
            return (
                tuple(row(each, seat) for each in part) if isinstance(part, tuple) else part[seat]
            )

        own = {agent: row(actions, self.seats.index(agent)) for agent in self.game.asked}
        return self.stacked(*self.game.step(own)[:3])

    def stacked(self, observations, rewards, terminated):
        self.seen |= observations
        any_agent = next(iter(self.game.masks))
        masks = [self.game.mask_of(s if s in observations else any_agent) for s in self.seats]
        return ArrayStep(
            observations={
                key: np.stack([self.seen[s][key] for s in self.seats])
                for key in self.game.seen_space
            },
            acting=np.array([seat in observations for seat in self.seats]),
            rewards=np.array([rewards.get(seat, 0.0) for seat in self.seats]),
            terminated=np.array([terminated.get(seat, False) for seat in self.seats]),
            action_mask=None if masks[0] is None else np.stack(masks),
            all_terminated=terminated.get("__all__", False),
        )
