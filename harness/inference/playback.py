"""Measures a random policy and films the trained one, for a report.

`python -m harness.inference.playback RUN FOLDER SECONDS` completes the playback.json in the folder.
"""

import io
import os
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness import redaction, usercode
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvVariant
from harness.envs.vector.episode_set import EpisodeSet
from harness.errors import ConfigError, HarnessError
from harness.inference import loading
from harness.inference.episodes import Lineup, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.video import FRAMES_PER_SECOND, VideoRecorder
from harness.processes import keeper, last_words
from harness.reporting.playback import DONE, Playback

MAX_EPISODES = 100
ENOUGH_EPISODES, ENOUGH_STEPS = 10, 10_000
MIN_FRAMES, MAX_FRAMES, MAX_PIXELS = 60, 200, 400


def complete(playback: Playback, run: Path, folder: Path, seconds: float) -> None:
    with ExitStack() as stack:
        trained = loading.load(run, playback.trial, None, 0, with_env=stack, is_lazy=True)
        experiment = trained.experiment
        with usercode.user_code_errors("The environment or the model raised an exception."):
            if not experiment.self_play:  # There, the random player's rating is 0.
                in_training = replace(trained, variant=EnvVariant(trained.variant.stage))
                has_args = bool(experiment.evaluation.args)
                seconds /= 2 if has_args else 1
                levels, playback.random_episodes = _random_levels(in_training, seconds)
                evaluated = _random_levels(trained, seconds)[0] if has_args else levels
                playback.random = levels | {f"evaluation/{k}": v for k, v in evaluated.items()}
                playback.write(folder)
            _film(trained, playback)


def _random_levels(
    trained: LoadedPolicies, seconds: float
) -> tuple[dict[str, tuple[float, float]], int]:
    """The mean of each metric with its standard error, and the number of episodes."""
    lineup, deadline = (
        Lineup.at_random(trained, np.random.default_rng(0)),
        time.monotonic() + seconds,
    )
    episodes, steps = [], 0
    with closing(play_episodes(trained, lineup, range(MAX_EPISODES))) as series:
        for episode in series:
            episodes.append(episode)
            steps += episode.length
            is_enough = len(episodes) >= ENOUGH_EPISODES and steps >= ENOUGH_STEPS
            if is_enough or (len(episodes) > 1 and time.monotonic() > deadline):
                break
    played, levels = EpisodeSet.of(episodes, trained.experiment, trained.layout.all_policies), {}
    for name in played.metrics:
        if (level := played.estimate(name)) and level.sem is not None:
            # By the rule of three, a rate that has never varied may be off by 3 / n.
            is_rate = not level.error and level.mean in (0, 1)
            levels[name] = level.mean, 1.5 / level.size if is_rate else level.error
    return levels, len(episodes)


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
    film = _Film()
    try:
        film.open_env(trained.experiment, trained.variant).close()  # Before any network is built.
        options: Any = {"recorder": film, "recorded_episodes": MIN_FRAMES}
        with closing(play_episodes(trained, Lineup.of(trained), count(), **options)) as played:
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


def main(run: Path, folder: Path, seconds: float) -> None:
    playback = Playback.read(folder)
    assert playback
    try:
        complete(playback, run, folder, seconds)
    except HarnessError as error:
        note = f"Playing the environment for the report failed. {error}"
        playback.notes.append(redaction.blanked(note))
        playback.has_failed = True
    playback.write(folder)
    (folder / DONE).touch()


if __name__ == "__main__":
    if (code := keeper.keep(os.getppid())) is not None:
        os._exit(code)
    last_words.leave()
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
    last_words.exit_quietly(0)
