"""Scores trained policies, beside random ones on the same episodes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from harness import usercode
from harness.envs.vector.env import Arena, open_envs
from harness.envs.vector.episode_stats import Tally
from harness.errors import ConfigError, EnvError
from harness.inference import loading
from harness.inference.loading import Trained
from harness.inference.video import Film
from harness.runs.reader import Location
from harness.sampling.actor import Actor, Aids, Decision
from harness.sampling.collector import LONGEST_EPISODE
from harness.sampling.rollout_buffer import Track
from harness.seeding import seeded_globally
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK

_CHANGEABLE = ("env.args", "env.source", "model.custom", ".model.custom", ".fixed")


def evaluate(
    location: Location,
    *,
    episodes: int,
    seed: int,
    trial: str | None,
    iteration: int | None,
    overrides: Sequence[str],
    explore: bool,
    video: Path | None,
) -> dict[str, Any]:
    if episodes < 1 or not 0 <= seed < 2**31:
        raise ConfigError("episodes must be 1 or more, and seed from 0 to 2**31 - 1.")
    for assignment in overrides:
        path = assignment.partition("=")[0].strip()
        if not path.startswith(_CHANGEABLE[:3]) and not any(e in path for e in _CHANGEABLE[3:]):
            raise ConfigError(
                f"--set {assignment} would be ignored. An evaluation takes env.args, env.source, "
                "model.custom and policies.NAME.fixed."
            )
    film = Film(video) if video else None
    with ExitStack() as stack:
        stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
        trained = loading.load(
            location, trial, iteration, seed, overrides=overrides, with_env=stack
        )
        return _evaluate(trained, episodes, seed, explore, film)


def _evaluate(
    trained: Trained, episodes: int, seed: int, explore: bool, film: Film | None
) -> dict[str, Any]:
    if trained.experiment.env.is_external:
        raise ConfigError(
            "The run's environment is external. Score it from a client of `harness serve`, or "
            "name one in Python: --set env.source=FILE.py:NAME"
        )
    seeds, rng = range(seed, seed + episodes), np.random.default_rng(seed)
    chance = {
        name: _Chance(policy.actions, rng)
        for name, policy in trained.layout.policies.items()
        if trained.experiment.settings_of(name).trainable
    }
    with usercode.blamed_on("The environment or the model raised an exception."):
        played = _play(trained, trained.actors, seeds, explore, film)
        baseline = _play(trained, trained.actors | chance, seeds, explore, None)
    return {
        **trained.origin,
        "episodes": episodes,
        "seed": seed,
        **_scores(played, trained),
        "random": _scores(baseline, trained),
        "video": film and film.save(),
        "warnings": trained.warnings,
    }


def interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [fmean(values) - float(half), fmean(values) + float(half)]


class _Chance:
    initial_state: Sequence[np.ndarray] = ()

    def __init__(self, actions: ActionCodec, rng: np.random.Generator) -> None:
        self._actions, self._rng = actions, rng

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, aids: Aids
    ) -> Decision:
        unused = np.zeros(len(rows), np.float32)
        actions = self._actions.random(len(rows), self._rng, aids.get(MASK))
        return Decision(actions, unused, unused, unused, ())


def _play(
    trained: Trained, actors: Mapping[str, Actor], seeds: range, explore: bool, film: Film | None
) -> Tally:
    experiment = trained.experiment
    (env,) = [film.open_env(experiment)] if film else open_envs(experiment, [0])
    tracks = {
        name: Track.of(actor, experiment.settings_of(name), explore=explore, record=False)
        for name, actor in actors.items()
    }
    arena = Arena([env], trained.layout, experiment, normalizers=trained.normalizers())
    with closing(arena):
        for seed in seeds:
            with seeded_globally(seed):
                arena.reset(0, seed)
                is_filmed = film and seed == seeds[0]
                _episode(arena, tracks, lambda: film.add(env) if film and is_filmed else None)  # noqa: B023
    return arena.tally


def _episode(arena: Arena, tracks: dict[str, Track], look: Callable[[], None]) -> None:
    for _ in range(LONGEST_EPISODE):
        look()
        orders = {}
        for name, arrivals in arena.take().items():
            tracks[name].receive(arrivals)
            if order := tracks[name].advance(np.ones(1, bool)):
                orders[name] = order
        if arena.step([0], orders):
            arena.take()
            return
    raise EnvError(f"An episode has not ended in {LONGEST_EPISODE:,} steps.")


def _scores(tally: Tally, trained: Trained) -> dict[str, Any]:
    def summed(returns: list[float]) -> dict[str, Any]:
        return {
            "return_mean": fmean(returns),
            "return_interval": interval(returns),
            "returns": returns,
        }

    return summed([episode.total for episode in tally.episodes]) | {
        "episode_len_mean": fmean(episode.length for episode in tally.episodes),
        "policies": {
            name: summed([episode.returns.get(name, 0.0) for episode in tally.episodes])
            for name in trained.layout.everyone
        },
        "info": tally.info_means(),
    }
