"""Those who can take a side in a game: checkpoints, exports, scripts and the random player."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness import usercode
from harness.config.document import native_path
from harness.config.self_play import RANDOM
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference import export, loading
from harness.inference.loading import LoadedPolicies
from harness.runs.reader import StoredRun, open_checkpoint, run_of
from harness.runs.s3.mirror import is_address


@dataclass(frozen=True)
class Entry:
    """A player as the user named it, before it is loaded."""

    name: str
    location: str = ""
    """The run, checkpoint or export. Empty for a script and for the random player."""
    trial: str | None = None
    iteration: int | None = None
    is_every_checkpoint: bool = False

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> "Entry":
        text = os.fspath(given).strip()
        run, at, which = text.rpartition("@")
        if text.lower() == RANDOM:
            return cls(RANDOM)
        if text and os.path.isdir(native_path(text)):
            return cls(text, text)
        if at and which.lower() == "all":
            return cls(run, run, is_every_checkpoint=True)
        if at and which.isdecimal():
            return cls(text, run, iteration=int(which))
        if is_address(text):
            return cls(text, text)
        if ":" in str(native_path(text)):
            return cls(text)
        raise ConfigError(
            f"There is no run {text!r}. A player is RUN, RUN@ITERATION, an export, "
            "file.py:function or random."
        )

    @classmethod
    def of_run(
        cls, run: str | os.PathLike[str], trial: str | None, iteration: int | None
    ) -> "Entry":
        """The subject of `evaluate`, whose iteration may be an option or follow an `@`."""
        text = os.fspath(run)
        location, at, which = text.rpartition("@")
        if not (at and which.isdecimal()) or os.path.isdir(native_path(text)):
            return cls(text, text, trial, iteration)
        if iteration not in (None, int(which)):
            raise ConfigError(f"{text} and --iteration {iteration} name different checkpoints.")
        return cls(text, location, trial, int(which))

    @property
    def is_run(self) -> bool:
        return bool(self.location) and not export.is_export(native_path(self.location))

    def expanded(self) -> list["Entry"]:
        """For `RUN@all`, each kept checkpoint of the best trial."""
        if (
            self.location
            and not self.is_run
            and (self.iteration is not None or self.is_every_checkpoint)
        ):
            raise ConfigError(f"{self.location} is an export, which has no other iteration.")
        if not self.is_every_checkpoint:
            return [self]
        run, trial, _ = open_checkpoint(self.location, self.trial)
        kept, _ = run.directory.trial(trial).checkpoints()
        return [Entry(f"{self.name}@{each.iteration}", str(each.path)) for each in kept]


@dataclass(frozen=True)
class Player:
    name: str
    source: LoadedPolicies | Script


def load_players(
    entries: Sequence[Entry], seed: int, stack: ExitStack, overrides: Sequence[str] = ()
) -> tuple[LoadedPolicies, list[Player]]:
    """The first run, whose environment stays usable while `stack` is open, and every player."""
    host = next((each for each in entries if each.is_run), None)
    if host is None:
        raise ConfigError("A game needs a run among its players, to take the environment from.")
    stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
    sources: dict[int, LoadedPolicies | Script] = {}
    # Loading a run drops the code of the runs before it, so the host and the scripts come last.
    for index, entry in sorted(enumerate(entries), key=lambda e: (not e[1].location, e[1] is host)):
        own_seed = seed * len(entries) + index
        if entry is host:
            sources[index] = trained = loading.load(
                host.location,
                host.trial,
                host.iteration,
                own_seed,
                overrides=overrides,
                with_env=stack,
            )
        elif entry.is_run:
            _require_framework(entry)
            sources[index] = loading.load(entry.location, entry.trial, entry.iteration, own_seed)
        elif entry.location:
            sources[index] = export.read(native_path(entry.location), own_seed)
        else:
            sources[index] = Script.load(str(native_path(entry.name)), f"The player {entry.name}")
    trained.require_own_env()
    return trained, [Player(entry.name, sources[index]) for index, entry in enumerate(entries)]


def _require_framework(entry: Entry) -> None:
    run = StoredRun.open(run_of(entry.location)[0])
    if not usercode.is_installed(framework := run.summary.framework):
        raise ConfigError(
            f"{entry.name} was trained with {framework}, which is not installed here. Export it "
            "where that is, with `harness export`, and name the export instead."
        )


def warnings_about(players: Sequence[Player], host: LoadedPolicies) -> Iterator[str]:
    for player in players:
        if not isinstance(loaded := player.source, LoadedPolicies):
            continue
        yield from loaded.warnings
        ours, theirs = _game(host), _game(loaded)
        differing = [key for key in ours if ours[key] != theirs[key]]
        if differing and not loaded.experiment.env.is_external:
            yield f"{player.name} was trained with other {' and '.join(differing)} than these."


def _game(loaded: LoadedPolicies) -> dict[str, object]:
    """Each run has a copy of the code, so only a file's name can be compared."""
    env = loaded.experiment.env
    wrappers = [(Path(each.source).name, each.args) for each in env.wrappers]
    return {"env.source": Path(env.source).name, "env.args": env.args, "env.wrappers": wrappers}
