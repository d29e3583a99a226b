"""Experiments on the games in cases/games.py, and trainers whose moves are known."""

import numpy as np

from tests.backends.support import settings
from tests.support import case

TEAMS = ["blue_*", "red_*"]


def script(name):
    return case(f"games.py:{name}")


def game(name="Higher", algorithm="PPO", args=None, model=None, **self_play):
    config = settings(f"games.py:{name}", algorithm, args, model, use_kl_loss=False)
    return config | ({"self_play": self_play} if self_play else {})


def always(trainer, action):
    """Make each policy's network choose that action, by the bias of its last layer."""
    for name, learner in trainer.learners.items():
        state, options = learner.get_state(name), trainer.spec.layout.policies[name].actions.logits
        biases = [key for key, value in state["weights"].items() if value.shape == (options,)]
        (key,) = biases
        state["weights"][key] = 40 * np.eye(options, dtype=np.float32)[action]
        learner.set_state(name, state)
    return trainer
