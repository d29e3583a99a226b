"""Plays CartPole against a policy server until it goes away, and prints each episode's return.

Usage: cartpole_client.py [URL [SEED [EPISODES]]]
"""

import itertools
import sys

import gymnasium

from harness.client import PolicyClient, ServerError


def main(url: str = "http://127.0.0.1:9900", seed: str = "0", episodes: str = "") -> None:
    env, client = gymnasium.make("CartPole-v1"), PolicyClient(url, wait=180)
    print(f"Playing against {url}, and waiting up to 3 minutes for it to start.", file=sys.stderr)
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
    try:
        main(*sys.argv[1:])
    except ConnectionError as error:  # As it does when the run ends.
        print(error, file=sys.stderr)
    except ServerError as error:
        sys.exit(str(error))
