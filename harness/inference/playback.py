"""Measures a random policy and films the trained one, for a report.

`python -m harness.inference.playback RUN FOLDER` completes the playback.json in the folder.
"""

import io
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from harness import usercode
from harness.diagnosis.returns import Estimate
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvVariant
from harness.errors import ConfigError, HarnessError
from harness.inference import loading
from harness.inference.episodes import play_episodes, random_actors
from harness.inference.loading import LoadedPolicies
from harness.inference.video import FRAMES_PER_SECOND, VideoRecorder
from harness.runs.playback import Playback

MAX_EPISODES, MAX_SECONDS = 100, 15
ENOUGH_EPISODES, ENOUGH_STEPS = 10, 10_000
MIN_FRAMES, MAX_FRAMES, MAX_PIXELS = 60, 200, 400


def complete(playback: Playback, run: Path, folder: Path) -> None:
    with ExitStack() as stack:
        trained = loading.load(run, playback.trial, None, 0, with_env=stack)
        experiment = trained.experiment
        with usercode.user_code_errors("The environment or the model raised an exception."):
            if not experiment.self_play:  # There, the random player's rating is 0.
                in_training = replace(trained, variant=EnvVariant(trained.variant.stage))
                levels, playback.random_episodes = _random_levels(in_training)
                evaluated = _random_levels(trained)[0] if experiment.evaluation.args else levels
                playback.random = levels | {f"evaluation/{k}": v for k, v in evaluated.items()}
                playback.write(folder)
            _film(trained, playback)


def _random_levels(trained: LoadedPolicies) -> tuple[dict[str, tuple[float, float]], int]:
    """The mean of each metric with its standard error, and the number of episodes."""
    learners = random_actors(trained, np.random.default_rng(0))
    # For each metric and episode, the sum of its values and their number.
    samples: dict[str, list[tuple[float, int]]] = defaultdict(list)
    episodes, steps, start = 0, 0, time.monotonic()
    with closing(play_episodes(trained, trained.actors | learners, count(), True)) as played:
        for stats in played:
            for episode in stats.episodes:
                values = {f"policies/{k}/return_mean": v for k, v in episode.returns.items()}
                values |= {"return_mean": episode.total, "episode_len_mean": episode.length}
                values["score"] = sum(episode.returns.get(name, 0.0) for name in learners)
                for name, value in values.items():
                    samples[name].append((value, 1))
            for name, total in stats.info_sums.items():
                samples[f"info/{name}"].append((total, stats.info_counts[name]))
            episodes, steps = episodes + 1, steps + stats.env_steps
            is_enough = episodes >= ENOUGH_EPISODES and steps >= ENOUGH_STEPS
            is_late = episodes > 1 and time.monotonic() - start > MAX_SECONDS
            if is_enough or is_late or episodes == MAX_EPISODES:
                break
    levels = {name: _ratio(np.array(each)) for name, each in samples.items() if len(each) > 1}
    return {name: each for name, each in levels.items() if np.isfinite(each).all()}, episodes


def _ratio(samples: np.ndarray) -> Estimate:
    """The mean of all values, as training reports it. Only whole episodes are independent."""
    sums, counts = samples.T
    mean = sums.sum() / counts.sum()
    error = np.std(sums - mean * counts, ddof=1) / counts.mean() / np.sqrt(len(sums))
    if not error and mean in (0, 1):  # By the rule of three, such a rate may be off by 3 / n.
        error = 1.5 / len(sums)
    return Estimate(float(mean), float(error))


class _FilmIsFull(BaseException):
    """Ends a long episode. It is no Exception, which would be blamed on the user's code."""


class _Film(VideoRecorder):
    """Keeps the frames few and small, as the page holds them."""

    def __init__(self) -> None:
        self.frames: list[Image.Image] = []

    def add(self, env: EnvAdapter) -> None:
        frame = Image.fromarray(np.array(env.frame(), np.uint8)).convert("RGB")
        frame.thumbnail((MAX_PIXELS, MAX_PIXELS))
        self.frames.append(frame)
        if len(self.frames) == MAX_FRAMES:
            raise _FilmIsFull

    def end_episode(self, env: EnvAdapter) -> None:
        with suppress(Exception):  # An environment need not render once its episode is over.
            self.add(env)

    def gif(self) -> bytes:
        first, *rest = self.frames
        options = {"append_images": rest, "duration": 1000 // FRAMES_PER_SECOND, "loop": 0}
        first.save(file := io.BytesIO(), "GIF", save_all=True, **options)
        return file.getvalue()


def _film(trained: LoadedPolicies, playback: Playback) -> None:
    """Whole episodes, until the film is long enough."""
    film, explore = _Film(), trained.experiment.evaluation.explore
    try:
        with closing(
            play_episodes(trained, trained.actors, count(), explore, film, MIN_FRAMES)
        ) as played:
            while len(film.frames) < MIN_FRAMES:
                next(played)
    except _FilmIsFull:
        pass
    except ConfigError:
        if film.frames:
            raise
        playback.notes.append("There is no film: the environment's render() gives no RGB array.")
        return
    playback.film, playback.film_iteration = film.gif(), trained.origin["iteration"]


def main(run: Path, folder: Path) -> None:
    playback = Playback.read(folder)
    assert playback
    try:
        complete(playback, run, folder)
    except HarnessError as error:
        playback.notes.append(f"Playing the environment for the report failed. {error}")
        playback.has_failed = True
    playback.write(folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
