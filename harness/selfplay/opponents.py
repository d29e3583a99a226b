"""Self-play as a runner sees it: each game gets an opponent, which plays one side of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import Agent
from harness.envs.vector.agent_memory import AgentIndex
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.env import MultiAgentVectorEnv, attended_lists
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.normalizer import RunningMeanStd
from harness.envs.vector.scripted_policy import Script, ScriptedPolicy
from harness.envs.vector.timestep import Actions, TimeSteps
from harness.models.actor import ActingModel, Actor
from harness.runs.checkpoint import Arrays
from harness.sampling.collector import BatchedPolicy
from harness.selfplay.sides import Sides

LATEST = "latest"
"""The name of the current weights, as an opponent."""


class FrozenWeights(NamedTuple):
    """A snapshot of every policy."""

    weights: dict[str, Arrays]
    observation_stats: dict[str, RunningMeanStd]


@dataclass(frozen=True)
class Matchmaking:
    shares: dict[str, float]
    """The probability of each opponent."""
    pool: Mapping[str, Callable[[], FrozenWeights]]
    """How to fetch each snapshot. A runner does so once, when it first plays it."""


class OpponentPool:
    """A runner's copies of the pool. They share a few networks, as few of them play at once."""

    def __init__(self, build: Callable[[str], ActingModel], rng: np.random.Generator) -> None:
        self._build, self._rng = build, rng
        self._fetched: dict[str, FrozenWeights] = {}
        self._idle: dict[str, list[tuple[ActingModel, Actor]]] = defaultdict(list)
        self.matchmaking = Matchmaking({}, {})

    def update(self, matchmaking: Matchmaking) -> None:
        self.matchmaking = matchmaking
        self._fetched = {k: v for k, v in self._fetched.items() if k in matchmaking.pool}

    def weights_of(self, name: str) -> FrozenWeights:
        if name not in self._fetched:
            self._fetched[name] = self.matchmaking.pool[name]()
        return self._fetched[name]

    def borrow(self, policy: str, weights: Arrays) -> tuple[ActingModel, Actor]:
        if not self._idle[policy]:
            network = self._build(policy)
            self._idle[policy].append((network, network.make_actor(self._rng)))
        borrowed = self._idle[policy].pop()
        borrowed[0].set_weights(weights)
        return borrowed

    def give_back(self, policy: str, borrowed: tuple[ActingModel, Actor]) -> None:
        self._idle[policy].append(borrowed)


class _Game(NamedTuple):
    opponent: str = LATEST
    number: int = 0
    """The opponent's. The current weights are 0."""
    learners_side: int = 0


class _FrozenPolicy(NamedTuple):
    """One policy of a snapshot. It normalises observations as it did when it was taken."""

    borrowed: tuple[ActingModel, Actor]
    policy: BatchedPolicy
    stats: RunningMeanStd | None


class _PlayerIndex(AgentIndex):
    """Who plays each time step's agent, which depends on the game that it is in."""

    def __init__(
        self, policy: str, env_batch: EnvBatch, side_of: Callable[[Agent], int], games: list[_Game]
    ) -> None:
        super().__init__(policy, env_batch, side_of)
        self._games = games

    def _index(self, agent: Agent, env: int) -> int:
        game = self._games[env]
        return 0 if self._index_of(agent) == game.learners_side else game.number


class Opponents:
    """Takes the opponents' time steps out of a vector environment's, and acts on them.

    Games that begin close together meet the same snapshot, so that it acts for many at once.
    """

    def __init__(
        self,
        env: MultiAgentVectorEnv,
        experiment: Experiment,
        pool: OpponentPool,
        rng: np.random.Generator,
    ) -> None:
        assert experiment.self_play
        self._env, self._experiment, self._pool, self._rng = env, experiment, pool, rng
        sides = Sides(env.layout, experiment.self_play)
        side_of = env.env_batch.side_of = lru_cache(10_000)(sides.index_of)
        self._scripts = {
            name: Script.load(reference, f"self_play.opponents: {name}")
            for name, reference in experiment.self_play.fixed_opponents.items()
        }
        self._games = [_Game()] * env.size
        self._numbers = {LATEST: 0}
        self._players = {
            policy: _PlayerIndex(policy, env.env_batch, side_of, self._games)
            for policy in env.layout.policies
        }
        self._seated: dict[str, dict[str, _FrozenPolicy | ScriptedPolicy]] = {}
        self._snapshot, self._games_left = "", 0

    def begin_game(self, env: int) -> None:
        matchmaking = self._pool.matchmaking
        opponent = self._draw(matchmaking.shares)
        if opponent in matchmaking.pool:
            if not self._games_left or self._snapshot not in matchmaking.pool:
                self._snapshot, self._games_left = opponent, self._env.size
            opponent, self._games_left = self._snapshot, self._games_left - 1
        if opponent != LATEST and opponent not in self._seated:
            self._seat(opponent)
        number = self._numbers.setdefault(opponent, len(self._numbers))
        self._games[env] = _Game(opponent, number, int(self._rng.integers(2)))

    def end_game(self, env: int, episode: Episode) -> None:
        episode.opponent, _, episode.learners_side = self._games[env]

    def take_theirs(
        self, policy: str, timesteps: TimeSteps, unnormalized: np.ndarray
    ) -> TimeSteps | None:
        players = self._players[policy](timesteps)
        if not players.any():
            return timesteps
        for name, seated in self._seated.items():
            if not (rows := players == self._numbers[name]).any():
                continue
            opponent, theirs = seated[policy], timesteps.take(rows)
            if isinstance(opponent, ScriptedPolicy):
                opponent.receive(theirs)
                continue
            if opponent.stats:
                standard = opponent.stats.standardise(unnormalized[rows])
                theirs.observations[:, : standard.shape[1]] = standard
            opponent.policy.observe(theirs)
        return None if players.all() else timesteps.take(players == 0)

    def with_their_actions(
        self, envs: Sequence[int], actions: dict[str, Actions]
    ) -> dict[str, Actions]:
        """Add the opponents' actions. First unseat those whose games have all ended."""
        for name in self._seated.keys() - {game.opponent for game in self._games}:
            for policy, opponent in self._seated.pop(name).items():
                if isinstance(opponent, _FrozenPolicy):
                    self._pool.give_back(policy, opponent.borrowed)
        parts = defaultdict(list, {policy: [each] for policy, each in actions.items()})
        is_stepping = np.zeros(self._env.size, bool)
        is_stepping[list(envs)] = True
        for policy, opponent in (pair for each in self._seated.values() for pair in each.items()):
            if isinstance(opponent, ScriptedPolicy):
                chosen = opponent.act(envs, self._rng)
            else:
                chosen = opponent.policy.act(is_stepping)
            if chosen:
                parts[policy].append(chosen)
        return {
            policy: Actions(*map(np.concatenate, zip(*each, strict=True)))
            for policy, each in parts.items()
        }

    def _draw(self, shares: dict[str, float]) -> str:
        cumulative = np.cumsum(list(shares.values()))
        return list(shares)[cumulative.searchsorted(self._rng.random() * cumulative[-1], "right")]

    def _seat(self, name: str) -> None:
        env, seated = self._env, self._seated.setdefault(name, {})
        for policy, spaces in env.layout.policies.items():
            if script := self._scripts.get(name):
                seated[policy] = ScriptedPolicy(policy, script, spaces, env.env_batch)
                continue
            frozen = self._pool.weights_of(name)
            borrowed = self._pool.borrow(policy, frozen.weights[policy])
            if stats := frozen.observation_stats.get(policy):
                stats = stats.shared_across(attended_lists(self._experiment, policy, spaces))
            acting = BatchedPolicy(borrowed[1], explore=True)
            seated[policy] = _FrozenPolicy(borrowed, acting, stats)
