"""Measures a random policy and records a video of the trained one, for a report.

`python -m harness.inference.playback RUN FOLDER SECONDS` completes the playback.json in the folder.
"""

import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from harness import redaction, usercode
from harness.envs.schedule import EnvVariant
from harness.envs.vector.episode_set import EpisodeSet
from harness.errors import ConfigError, HarnessError
from harness.inference import loading
from harness.inference.episodes import RAISED, play_briefly, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.processes import keeper, last_words
from harness.reporting.playback import DONE, Playback

MAX_EPISODES = 100
ENOUGH_EPISODES, ENOUGH_STEPS = 10, 10_000
MIN_FRAMES, MAX_FRAMES, MAX_PIXELS = 60, 200, 400
"""The report's page holds the video, so it is short and small."""


@usercode.user_code_errors(RAISED)
def complete(playback: Playback, trained: LoadedPolicies, folder: Path, seconds: float) -> None:
    if not trained.experiment.self_play:  # There, the random player's rating is 0.
        in_training = replace(trained, variant=EnvVariant(trained.variant.stage))
        has_args = bool(trained.experiment.evaluation.args)
        seconds /= 2 if has_args else 1
        levels, playback.random_episodes = _random_levels(in_training, seconds)
        evaluated = _random_levels(trained, seconds)[0] if has_args else levels
        playback.random = levels | {f"evaluation/{k}": v for k, v in evaluated.items()}
        playback.write(folder)
    video = VideoRecorder(folder / "draft.gif", MIN_FRAMES, MAX_PIXELS)
    try:
        video.open_env(trained.experiment, trained.variant).close()
    except ConfigError:
        playback.notes.append("There is no video: the environment's render() gives no RGB array.")
        return
    play_briefly(trained, takewhile(lambda _: video.wants_more, count()), MAX_FRAMES, video)
    playback.video = Path(video.save()).read_bytes()
    playback.film_iteration = trained.origin["iteration"]


def _random_levels(
    trained: LoadedPolicies, seconds: float
) -> tuple[dict[str, tuple[float, float]], int]:
    """The mean of each metric with its standard error, and the number of episodes."""
    episodes, steps, deadline = [], 0, time.monotonic() + seconds
    with closing(play_episodes(trained.at_random(0), range(MAX_EPISODES))) as series:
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


def main(run: Path, folder: Path, seconds: float) -> None:
    playback = Playback.read(folder)
    assert playback
    try:
        with loading.playable(run, playback.trial, None, 0) as trained:
            complete(playback, trained, folder, seconds)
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
