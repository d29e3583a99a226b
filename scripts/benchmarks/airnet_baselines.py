"""Scores the random and greedy policies on airnet.

Usage: airnet_baselines.py [PATH=VALUE...], which override the quick-start's settings.
"""

import sys

from harness import config
from harness.envs.airnet import AirNet, baselines, make

EPISODES = 50

if __name__ == "__main__":
    env = make(**config.load(None, sys.argv[1:]).experiment.env.args | {"face": "arrays"})
    assert isinstance(env, AirNet)
    for policy in (baselines.random, baselines.greedy):
        score = baselines.score(env, policy, EPISODES)
        print(
            policy.__name__, "return {return_mean:,.0f}, connected {connected:.0%}".format(**score)
        )
