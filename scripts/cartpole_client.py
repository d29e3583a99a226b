"""Plays CartPole against a policy server until it goes away, and prints each episode's return.

Usage: cartpole_client.py [URL [SEED [EPISODES]]]
"""

import itertools
import sys
from contextlib import suppress

import gymnasium

from harness.client import PolicyClient


def main(url: str = "http://127.0.0.1:9900", seed: str = "0", episodes: str = "") -> None:
    env, client = gymnasium.make("CartPole-v1"), PolicyClient(url, wait=180)
    env.reset(seed=int(seed))
    for _ in range(int(episodes)) if episodes else itertools.count():
        episode, total = client.start_episode(), 0.0
        observation, _ = env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            action = client.get_action(episode, observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            client.log_returns(episode, reward)
            total += float(reward)
        client.end_episode(episode, observation, truncated=not terminated)
        print(total, flush=True)


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(*sys.argv[1:])
