"""Those who can take a side in a game: checkpoints, exports, scripts and the random player."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from harness.config.document import native_path
from harness.config.self_play import RANDOM
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference import export, loading
from harness.inference.loading import LoadedPolicies
from harness.runs.reader import Location, StoredRun, open_checkpoint
from harness.runs.s3.mirror import is_address


@dataclass(frozen=True, eq=False)
class Entry:
    """A player as the user named it, before it is loaded."""

    name: str
    location: str = ""
    """The run, checkpoint or export. Empty for a script and for the random player."""
    trial: str | None = None
    iteration: int | None = None
    is_every_checkpoint: bool = False

    @classmethod
    def parse(cls, given: Location) -> "Entry":
        text = os.fspath(given).strip()
        run, at, which = text.rpartition("@")
        is_folder = text and os.path.isdir(native_path(text))
        if text.lower() == RANDOM:
            return cls(RANDOM)
        if at and which.lower() == "all" and not is_folder:
            return cls(run, run, is_every_checkpoint=True)
        if is_folder or is_address(text) or (at and which.isdecimal()):
            return cls.of_run(text)
        if ":" in str(native_path(text)):
            return cls(text)
        raise ConfigError(
            f"There is no run {text!r}. A player is RUN, RUN@ITERATION, an export, "
            "file.py:function or random."
        )

    @classmethod
    def of_run(
        cls, run: Location, trial: str | None = None, iteration: int | None = None
    ) -> "Entry":
        """Its iteration may be an option, or follow an `@`."""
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
        if not self.is_every_checkpoint:
            return [self]
        run, trial, _ = open_checkpoint(self.location, self.trial)
        kept, _ = run.directory.trial(trial).checkpoints()
        return [Entry(f"{self.name}@{each.iteration}", str(each.path)) for each in kept]

    def pinned(self) -> tuple["Entry", StoredRun]:
        """With its checkpoint chosen, as a run that is still training may get a better one."""
        run, trial, stored = open_checkpoint(self.location, self.trial, self.iteration)
        return Entry(self.name, str(run.path), trial, stored.iteration), run

    def playable(
        self, seed: int, changes: Sequence[str], **options: Any
    ) -> AbstractContextManager[LoadedPolicies]:
        return loading.playable(self.location, self.trial, self.iteration, seed, changes, **options)

    def load(self, seed: int | None, *, is_lazy: bool = False) -> LoadedPolicies:
        """The run, checkpoint or export, without its environment."""
        if self.is_run:
            loaded = loading.load(self.location, self.trial, self.iteration, seed, is_lazy=is_lazy)
        elif self.trial is None and self.iteration is None:
            loaded = export.read(native_path(self.location), seed)
        else:
            raise ConfigError(f"{self.location} is an export, and has no other trial or iteration.")
        return replace(loaded, name=self.name)


def scripted(host: LoadedPolicies, name: str, script: Script) -> LoadedPolicies:
    """The script as a player of all the agents in the host's environment."""
    # A script is not bound to the range that a network was trained to act in.
    fixed = {
        policy: replace(spaces, actions=spaces.actions.for_bounds(spaces.actions.within))
        for policy, spaces in host.layout.all_policies.items()
    }
    layout, scripts = replace(host.layout, policies={}, fixed=fixed), dict.fromkeys(fixed, script)
    empty = LoadedPolicies(host.experiment, layout, dict, {}, frozenset(), {})
    return replace(empty, name=name, variant=host.variant, scripts=scripts)


def fixed_opponents(host: LoadedPolicies) -> list[LoadedPolicies]:
    """Those of self-play, if that is on."""
    named = host.experiment.self_play.fixed_opponents if host.experiment.self_play else {}
    return [
        scripted(host, name, Script.load(reference, f"self_play.opponents: {name}"))
        for name, reference in named.items()
    ]
