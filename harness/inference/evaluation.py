"""Scores trained policies, beside random ones on the same episodes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from harness import usercode
from harness.envs.vector.env import MultiAgentVectorEnv, make_envs
from harness.envs.vector.episode_stats import EpisodeStats
from harness.errors import ConfigError, EnvError
from harness.inference import loading
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.runs.reader import Location
from harness.sampling.actor import Actor, ActorOutput, Extras
from harness.sampling.collector import LONGEST_EPISODE
from harness.sampling.rollout_buffer import RolloutBuffer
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
    recorder = VideoRecorder(video) if video else None
    with ExitStack() as stack:
        stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
        trained = loading.load(
            location, trial, iteration, seed, overrides=overrides, with_env=stack
        )
        return _evaluate(trained, episodes, seed, explore, recorder)


def _evaluate(
    trained: LoadedPolicies, episodes: int, seed: int, explore: bool, recorder: VideoRecorder | None
) -> dict[str, Any]:
    if trained.experiment.env.is_external:
        raise ConfigError(
            "The run's environment is external. Score it from a client of `harness serve`, or "
            "name one in Python: --set env.source=FILE.py:NAME"
        )
    seeds, rng = range(seed, seed + episodes), np.random.default_rng(seed)
    chance = {
        name: RandomActor(policy.actions, rng)
        for name, policy in trained.layout.policies.items()
        if trained.experiment.settings_of(name).trainable
    }
    with usercode.blamed_on("The environment or the model raised an exception."):
        played = _play(trained, trained.actors, seeds, explore, recorder)
        baseline = _play(trained, trained.actors | chance, seeds, explore, None)
    return {
        **trained.origin,
        "episodes": episodes,
        "seed": seed,
        **_scores(played, trained),
        "random": _scores(baseline, trained),
        "video": recorder and recorder.save(),
        "warnings": trained.warnings,
    }


def interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [fmean(values) - float(half), fmean(values) + float(half)]


class RandomActor:
    initial_state: Sequence[np.ndarray] = ()

    def __init__(self, actions: ActionCodec, rng: np.random.Generator) -> None:
        self._actions, self._rng = actions, rng

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        unused = np.zeros(len(rows), np.float32)
        actions = self._actions.random(len(rows), self._rng, extras.get(MASK))
        return ActorOutput(actions, unused, unused, unused, ())


def _play(
    trained: LoadedPolicies,
    actors: Mapping[str, Actor],
    seeds: range,
    explore: bool,
    recorder: VideoRecorder | None,
) -> EpisodeStats:
    experiment = trained.experiment
    (env,) = [recorder.open_env(experiment)] if recorder else make_envs(experiment, [0])
    tracks = {
        name: RolloutBuffer.of(actor, experiment.settings_of(name), explore=explore, record=False)
        for name, actor in actors.items()
    }
    vector_env = MultiAgentVectorEnv(
        [env], trained.layout, experiment, normalizers=trained.normalizers()
    )
    with closing(vector_env):
        for seed in seeds:
            with seeded_globally(seed):
                vector_env.reset(0, seed)
                is_filmed = recorder and seed == seeds[0]
                _episode(
                    vector_env,
                    tracks,
                    lambda: recorder.add(env) if recorder and is_filmed else None,  # noqa: B023
                )
    return vector_env.episode_stats


def _episode(
    vector_env: MultiAgentVectorEnv, tracks: dict[str, RolloutBuffer], look: Callable[[], None]
) -> None:
    for _ in range(LONGEST_EPISODE):
        look()
        orders = {}
        for name, timesteps in vector_env.poll().items():
            tracks[name].receive(timesteps)
            if order := tracks[name].advance(np.ones(1, bool)):
                orders[name] = order
        if vector_env.step([0], orders):
            vector_env.poll()
            return
    raise EnvError(f"An episode has not ended in {LONGEST_EPISODE:,} steps.")


def _scores(episode_stats: EpisodeStats, trained: LoadedPolicies) -> dict[str, Any]:
    def summed(returns: list[float]) -> dict[str, Any]:
        return {
            "return_mean": fmean(returns),
            "return_interval": interval(returns),
            "returns": returns,
        }

    return summed([episode.total for episode in episode_stats.episodes]) | {
        "episode_len_mean": fmean(episode.length for episode in episode_stats.episodes),
        "policies": {
            name: summed([episode.returns.get(name, 0.0) for episode in episode_stats.episodes])
            for name in trained.layout.all_policies
        },
        "info": episode_stats.info_means(),
    }
