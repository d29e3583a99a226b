"""The workloads as the peers need them: arrays with one row for each seat of each copy."""

import importlib
import multiprocessing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np


class Copies(gymnasium.Env):
    """An agent that leaves ends its seat's episode, and a new agent takes the seat at once.

    A list of neighbours is padded with zeros. Masks are left out: relay ignores a wrong choice.
    """

    is_multiagent = True

    def __init__(self, env: dict[str, Any], count: int, seed: int = 0) -> None:
        file, _, name = env["source"].rpartition(":")
        build, args = getattr(importlib.import_module(Path(file).stem), name), env.get("args", {})
        self._envs = [build(args) if name == "Swarm" else build(**args) for _ in range(count)]
        self._seed, first = seed * count, self._envs[0]
        agents = list(first.reset()[0])
        self.seats, self.num_agents = len(agents), count * len(agents)
        self.rows_per_episode = self.seats * first.max_steps
        if name == "Swarm":
            seen, self.action_space = (
                first.observation_spaces[agents[0]],
                first.action_spaces[agents[0]],
            )
        else:
            seen, self.action_space = first.observation_space, first.action_space
        self._has_lists = isinstance(seen, gymnasium.spaces.Dict)
        if self._has_lists:
            items = seen["neighbours"]
            width = seen["own"].shape[0] + items.max_len * items.child_space.shape[0]
            seen = gymnasium.spaces.Box(-1, 1, (width,))
        self.observation_space = seen

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        seen = [env.reset(seed=self._seed + n)[0] for n, env in enumerate(self._envs)]
        self._seated = [list(each) for each in seen]
        return self._encoded([row for each in seen for row in each.values()]), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        rows, rewards, ended = [], [], np.zeros((len(self._envs), self.seats), bool)
        by_copy = actions.reshape(*ended.shape, *actions.shape[1:]).tolist()
        for env, seated, own, ends in zip(self._envs, self._seated, by_copy, ended, strict=True):
            seen, paid, terminated, truncated, _ = env.step(dict(zip(seated, own, strict=True)))
            rewards += map(paid.get, seated)
            if terminated.pop("__all__") or truncated["__all__"]:
                seen = env.reset()[0]
                seated[:], ends[:] = seen, True
            elif terminated:
                joining = [agent for agent in seen if agent not in seated]
                for gone, new in zip(terminated, joining, strict=True):
                    seat = seated.index(gone)
                    seated[seat], ends[seat] = new, True
            rows += map(seen.get, seated)
        ended = ended.ravel()
        return self._encoded(rows), np.array(rewards, np.float32), ended, np.zeros_like(ended), {}

    def _encoded(self, rows: list[Any]) -> np.ndarray:
        if not self._has_lists:
            return np.array(rows)
        own = np.array([row["own"] for row in rows])
        items = np.array([item for row in rows for item in row["neighbours"]])
        counts = np.array([len(row["neighbours"]) for row in rows])
        padded = np.zeros((len(rows), self.observation_space.shape[0] - own.shape[1]), np.float32)
        padded[np.arange(padded.shape[1]) < counts[:, None] * items.shape[-1]] = items.ravel()
        return np.hstack([own, padded])


class Subprocesses:
    """`Copies` in each of several processes, with one message to and from each for a step.

    This is how Stable-Baselines3's SubprocVecEnv works, but that has one row for each process.
    """

    def __init__(self, env: dict[str, Any], count: int, workers: int) -> None:
        self._pipes = []
        for seed in range(workers):
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, Copies(env, count, seed)
            multiprocessing.get_context("fork").Process(
                target=_serve, args=arguments, daemon=True
            ).start()
            self._pipes.append(ours)

    def reset(self) -> list[np.ndarray]:
        return self._ask([None] * len(self._pipes))

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        return self._ask(np.split(actions, len(self._pipes)))

    def _ask(self, messages: list[Any]) -> list[np.ndarray]:
        for pipe, message in zip(self._pipes, messages, strict=True):
            pipe.send(message)
        answers = [pipe.recv() for pipe in self._pipes]
        return [np.concatenate(parts) for parts in zip(*answers, strict=True)]


def _serve(pipe: Connection, copies: Copies) -> None:
    while True:
        actions = pipe.recv()
        pipe.send(copies.reset()[:1] if actions is None else copies.step(actions)[:3])
