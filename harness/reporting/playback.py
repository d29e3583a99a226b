"""playback.json and playback.gif: a random policy's level, and a film of a trial's best policy."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.errors import ConfigError
from harness.runs import atomic

_RESULTS, _FILM = "playback.json", "playback.gif"
DONE = "done"
"""The file by which a player shows that it did not exit halfway."""


@dataclass
class Playback:
    trial: str
    trial_iterations: int
    """How far the trial had come. A resume makes the playback out of date."""
    random: dict[str, tuple[float, float]] = field(default_factory=dict)
    """A random policy's mean and its standard error, for each metric that episodes give.

    Its `score` is the default one.
    """
    random_episodes: int = 0
    film_iteration: int | None = None
    film: bytes = b""
    """A GIF."""
    notes: list[str] = field(default_factory=list)
    """Why a part is missing."""
    has_failed: bool = False
    """Whether another try might give more."""

    def write(self, folder: Path) -> None:
        if self.film:
            atomic.replace(folder / _FILM, self.film)
        else:
            (folder / _FILM).unlink(missing_ok=True)
        stored = {name: value for name, value in asdict(self).items() if name != "film"}
        atomic.replace(folder / _RESULTS, atomic.as_json(stored))

    @classmethod
    def read(cls, folder: Path) -> "Playback | None":
        """None if it is missing or damaged, as it can be made again."""
        try:
            playback = atomic.read_json(folder / _RESULTS, cls)
            if playback.film_iteration is not None:
                playback.film = atomic.read_bytes(folder / _FILM)
        except (ConfigError, OSError):
            return None
        return playback
