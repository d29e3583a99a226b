"""A random policy's level, and a video of a trial's best policy, as playback.json and .gif."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness import redaction
from harness.errors import ConfigError, end_of
from harness.processes import keeper, last_words
from harness.runs import atomic
from harness.runs.reader import StoredRun
from harness.runs.s3 import bucket_copy
from harness.runs.summary import TrialSummary

TIME_LIMIT, RANDOM_SECONDS = 90, 15
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
_RESULTS, _VIDEO = "playback.json", "playback.gif"
DONE = "done"
"""The file by which a player shows that it did not exit halfway."""


@dataclass
class Playback:
    trial: str
    trial_iterations: int
    """How far the trial had come. A resume makes the playback out of date."""
    random: dict[str, tuple[float, float]] = field(default_factory=dict)
    """A random policy's mean and standard error, by metric. `score` is the default score."""
    random_episodes: int = 0
    film_iteration: int | None = None
    """Of the video's checkpoint. Runs store it under this name."""
    video: bytes = b""
    """A GIF."""
    notes: list[str] = field(default_factory=list)
    """Why a part is missing."""
    has_failed: bool = False
    """Whether another try might give more."""

    def write(self, folder: Path) -> None:
        if self.video:
            atomic.replace(folder / _VIDEO, self.video)
        else:
            (folder / _VIDEO).unlink(missing_ok=True)
        stored = {name: value for name, value in asdict(self).items() if name != "video"}
        atomic.replace(folder / _RESULTS, atomic.as_json(stored))

    @classmethod
    def read(cls, folder: Path) -> "Playback | None":
        """None if it is missing or damaged, as it can be made again."""
        try:
            playback = atomic.read_json(folder / _RESULTS, cls)
            if playback.film_iteration is not None:
                playback.video = atomic.read_bytes(folder / _VIDEO)
        except (ConfigError, OSError):
            return None
        return playback


def play_trial(
    run: StoredRun, trial: TrialSummary, say: Callable[[str], None], seconds: float
) -> Playback | None:
    """`seconds` are for the random policy. None if the trial has no checkpoint."""
    if not (checkpoints := list(run.directory.trial(trial.id).path.glob("checkpoint_*"))):
        return None
    for each in checkpoints:
        bucket_copy.fetch(each)  # The player's process knows only the folder.
    say(f"Playing {run.summary.name} for the report: a random policy, and a video of the best.")
    with tempfile.TemporaryDirectory(prefix="harness-play-") as name:
        (playback := Playback(trial.id, trial.iterations)).write(folder := Path(name))
        failure = _run_player(run.path, folder, min(seconds, RANDOM_SECONDS), say)
        playback = Playback.read(folder) or playback
    if failure:
        note = redaction.blanked(f"Playing the environment for the report {failure}")
        playback.notes, playback.has_failed = [*playback.notes, note], True
    return playback


def _run_player(run: Path, folder: Path, seconds: float, say: Callable[[str], None]) -> str | None:
    """Run the user's code in a process that stores each part in the folder. Returns any failure."""
    command = [sys.executable, "-m", "harness.inference.playback", str(run), str(folder)]
    env = os.environ | _VARIABLES | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with (log := folder / "output").open("ab") as out:
        player = subprocess.Popen(
            [*command, str(seconds)], stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env
        )
    try:
        for third in (1, 2, 3):
            with suppress(subprocess.TimeoutExpired):
                code = player.wait(TIME_LIMIT / 3)
                if (folder / DONE).exists():
                    return None
                return f"failed: its process {last_words.explain([end_of(log)], code)}"
            player.send_signal(last_words.SHOW_STACK)
            time.sleep(0.5)
            where = last_words.whereabouts([end_of(log)])
            if third < 3:
                say(f"Still playing after {TIME_LIMIT * third / 3:.0f} s.{where}")
        return f"was stopped after {TIME_LIMIT} s.{where}"
    finally:
        if player.poll() is None:
            keeper.end(player.pid)
            player.wait()
