"""Games whose results can be worked out by hand, and scripts that play them."""

import numpy as np
from gymnasium import spaces

from harness.envs import ArrayStep


class Higher:
    """For `rounds` rounds every agent names a number, and the side with the higher sum is paid 1.

    An agent observes the round, its side and some noise.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, team=1, rounds=1, pays_both=False):
        self.possible_agents = [f"{side}_{n}" for side in ("blue", "red") for n in range(team)]
        self.rounds, self.pays_both, self.rng = rounds, pays_both, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.round = 0
        return self.observe(), {}

    def step(self, actions):
        assert list(map(str, sorted(actions))) == self.possible_agents
        self.round += 1
        sign = {agent: 1 if agent.startswith("blue") else -1 for agent in actions}
        result = self.result(sum(sign[agent] * int(action) for agent, action in actions.items()))
        rewards = {agent: result * sign[agent] for agent in actions}
        if self.pays_both:
            rewards = {agent: float(action) for agent, action in actions.items()}
        return self.observe(), rewards, {"__all__": self.round == self.rounds}, {}, {}

    def result(self, lead):
        return float(np.sign(lead))

    def observe(self):
        return {
            agent: np.array([self.round, "red" in agent, 50 + self.rng.normal()], np.float32)
            for agent in self.possible_agents
        }


class RockPaperScissors(Higher):
    def result(self, lead):
        return [0.0, 1.0, -1.0][lead % 3]


class Unlike(Higher):
    """Red sees less, and has a fourth number."""

    def __init__(self):
        super().__init__()
        self.observation_spaces = {"blue_0": self.observation_space, "red_0": spaces.Discrete(1)}
        self.action_spaces = {"blue_0": spaces.Discrete(3), "red_0": spaces.Discrete(4)}

    def observe(self):
        return super().observe() | {"red_0": 0}


class Gamble(Higher):
    """Blue's first number settles it. With 0 it wins 60% of games at once, and else 90% later."""

    action_space = spaces.Discrete(2)

    def __init__(self, rounds=12):
        super().__init__(rounds=rounds)

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        return super().reset()

    def step(self, actions):
        self.round += 1
        is_early = self.round == 1 and not actions["blue_0"]
        is_over = is_early or self.round == self.rounds
        result = is_over * (1.0 if self.rng.random() < (0.6 if is_early else 0.9) else -1.0)
        return self.observe(), {"blue_0": result, "red_0": -result}, {"__all__": is_over}, {}, {}


class HigherArrays:
    observation_space, action_space = Higher.observation_space, Higher.action_space

    def __init__(self, team=1, rounds=1):
        self.game = Higher(team, rounds)
        self.seats = self.game.possible_agents

    def reset_arrays(self, seed):
        return ArrayStep(observations=np.stack(list(self.game.reset()[0].values())))

    def step_arrays(self, actions):
        seen, paid, over, _, _ = self.game.step(dict(zip(self.seats, actions, strict=True)))
        return ArrayStep(
            observations=np.stack(list(seen.values())),
            rewards=np.array([paid[seat] for seat in self.seats]),
            all_terminated=over["__all__"],
        )


def zero(observation):
    return 0


def one(observation):
    return 1


def two(observation):
    return 2


def seven(observation):
    return 7
