"""OpenSpiel's two-player games with hidden information, in RLlib's multi-agent API.

An agent observes its information state. OpenSpiel's observation tensor forgets the bets, and so
merges states that a good strategy tells apart.
"""

import numpy as np
import pyspiel
from gymnasium import spaces


class Poker:
    possible_agents = ("player_0", "player_1")

    def __init__(self, game="kuhn_poker"):
        self.game = pyspiel.load_game(game)
        size, actions = self.game.information_state_tensor_size(), self.game.num_distinct_actions()
        self.observation_space = spaces.Box(0, 1, (size,))
        self.action_space = spaces.Discrete(actions)
        self.rng = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.position = self.game.new_initial_state()
        self._deal()
        return turn(self.position)

    def step(self, actions):
        (action,) = actions.values()
        self.position.apply_action(int(action))
        self._deal()
        if self.position.is_terminal():
            rewards = dict(zip(self.possible_agents, self.position.returns(), strict=True))
            return {}, rewards, {"__all__": True}, {}, {}
        observations, infos = turn(self.position)
        return observations, {}, {"__all__": False}, {}, infos

    def _deal(self):
        while self.position.is_chance_node():
            card, _ = pyspiel.sample_action(self.position.chance_outcomes(), self.rng.random())
            self.position.apply_action(card)


def turn(position):
    """The observation and the info of the player whose turn it is."""
    agent = Poker.possible_agents[position.current_player()]
    observation = np.array(position.information_state_tensor(), np.float32)
    return {agent: observation}, {agent: {"action_mask": np.array(position.legal_actions_mask())}}
