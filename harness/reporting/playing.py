"""Gets a ranking's playback. Playing runs the user's code, so it has a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness import redaction
from harness.errors import end_of
from harness.processes import keeper, last_words
from harness.reporting.configuration import Configuration
from harness.reporting.playback import DONE, Playback
from harness.reporting.ranking import Ranking
from harness.runs.s3 import bucket_copy

TIME_LIMIT, RANDOM_SECONDS = 90, 15
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


def stored_playback(configuration: Configuration) -> Playback | None:
    """The one in the configuration's run, if it is of that configuration as it stands."""
    playback = Playback.read(configuration.run.path)
    current = [(trial.id, trial.iterations) for trial in configuration.trials]
    return playback if playback and (playback.trial, playback.trial_iterations) in current else None


def borrowed_playback(ranking: Ranking) -> Playback | None:
    """The random policy's level from another run on the same task, without that run's film."""
    evaluation_args = ranking.best.experiment.evaluation.args
    for each in filter(ranking.has_task_of_best, ranking.configurations[1:]):
        found = stored_playback(each)
        if found and found.random and each.experiment.evaluation.args == evaluation_args:
            return Playback(
                found.trial, found.trial_iterations, found.random, found.random_episodes
            )
    return None


def play(ranking: Ranking, say: Callable[[str], None], seconds: float) -> Playback | None:
    """`seconds` are for the random policy. None if nothing can be played."""
    best, trial = ranking.best, ranking.best_trial
    if best.experiment.env.is_external or not trial:
        return None
    if not any(best.run.directory.trial(trial.id).path.glob("checkpoint_*")):
        return None
    for each in best.run.directory.trial(trial.id).path.glob("checkpoint_*"):
        bucket_copy.fetch(each)  # The player's process knows only the folder.
    say(f"Playing {ranking.title} for the report: a random policy, and a film of the best.")
    with tempfile.TemporaryDirectory(prefix="harness-play-") as name:
        folder = Path(name)
        (playback := Playback(trial.id, trial.iterations)).write(folder)
        failure = _run_player(best.run.path, folder, min(seconds, RANDOM_SECONDS), say)
        playback = Playback.read(folder) or playback
    if failure:
        note = f"Playing the environment for the report {failure}"
        playback.notes.append(redaction.blanked(note))
        playback.has_failed = True
    return playback


def _run_player(run: Path, folder: Path, seconds: float, say: Callable[[str], None]) -> str | None:
    """The player stores each part in the folder as it goes. Returns what went wrong."""
    command = [
        sys.executable,
        "-m",
        "harness.inference.playback",
        *map(str, (run, folder, seconds)),
    ]
    variables = (
        os.environ | _VARIABLES | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    )
    with (folder / "output").open("ab") as output:
        player = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
        )
    try:
        for third in (1, 2, 3):
            with suppress(subprocess.TimeoutExpired):
                code = player.wait(TIME_LIMIT / 3)
                break
            player.send_signal(last_words.SHOW_STACK)
            time.sleep(0.5)
            where = last_words.whereabouts([end_of(folder / "output")])
            if third == 3:
                return f"was stopped after {TIME_LIMIT} s.{where}"
            say(f"Still playing after {TIME_LIMIT * third / 3:.0f} s.{where}")
    finally:
        if player.poll() is None:
            keeper.end(player.pid)
            player.wait()
    if (folder / DONE).exists():
        return None
    return f"failed: its process {last_words.explain([end_of(folder / 'output')], code)}"
