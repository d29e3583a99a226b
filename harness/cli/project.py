"""The commands that write an experiment, or help to write one."""

import itertools
import json
import os
import shlex
from contextlib import suppress
from importlib import resources
from pathlib import Path

from typer import Argument, Option

import harness
from harness import invocation
from harness.cli.terminal import session
from harness.cli.text import aligned, show_warnings
from harness.config.document import native_path
from harness.errors import ConfigError
from harness.runs import atomic

_EXPERIMENT, _SCHEMA = "experiment.yaml", "experiment.schema.json"
_PURPOSES = {
    "rendezvous.py": "a small multi-agent environment, to change or replace",
    _EXPERIMENT: "what to train, and for how long",
    _SCHEMA: "the settings, for your editor's completion",
}


def init(
    folder: str | None = Argument(
        None, metavar="[DIR]", help="Where to write it. Default: here, or in Docker user/."
    ),
) -> None:
    """Start a project: a small environment, and an experiment.yaml that trains as it stands."""
    with session() as terminal:
        # The Compose services mount user/ for the user's own files.
        default, command = Path("user" if invocation.is_compose() else ""), invocation.command()
        path = default if folder is None else native_path(folder)
        another = f"{command} init {default / 'DIR'}"
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not os.path.isdir(nearest):
            raise ConfigError(f"{nearest} is not a folder. Name one: {another}")
        if taken := [str(path / name) for name in _PURPOSES if os.path.lexists(path / name)]:
            raise ConfigError(
                f"Nothing was written, as it would overwrite {', '.join(taken)}.\n"
                f"  Fix: name another folder: {another}"
            )
        _write_starter(path)
        files = [{"Wrote": str(path / name), "For": text} for name, text in _PURPOSES.items()]
        names = (f"runs/first-{n}" if n > 1 else "runs/first" for n in itertools.count(1))
        run = next(name for name in names if not os.path.lexists(name))
        # A path that begins with a dash would be read as an option.
        experiment = ("./" if str(path).startswith("-") else "") + str(path / _EXPERIMENT)
        terminal.out.print("\n".join(aligned(files)))
        terminal.out.print("\nTrain it, then score the policy and record a video:")
        terminal.out.print(f"  {command} train {shlex.quote(experiment)} --out {run}")
        terminal.out.print(f"  {command} evaluate {run} --video {run}.gif")
        folders = (path.resolve(), *path.resolve().parents)[:-1]
        is_kept = default.resolve() in folders or any(map(os.path.ismount, folders))
        if invocation.is_compose() and not is_kept:
            lost = f"{path} is inside the container, and goes with it. Name a folder in user/."
            show_warnings(terminal.err, [lost])


def _write_starter(folder: Path) -> None:
    """Write every file, or leave none, so that the command can be tried again."""
    starter, written = resources.files("harness.starter"), []
    files = {name: (starter / name).read_bytes() for name in _PURPOSES if name != _SCHEMA}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (files | {_SCHEMA: atomic.as_json(harness.schema())}).items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        for path in written:
            with suppress(OSError):
                path.unlink()
        fix = invocation.choose(
            f"name a folder in user/, and check that it belongs to user {os.getuid()}, who runs "
            "the container. HOST_UID in .env chooses that user.",
            "name a folder that you can write to.",
        )
        problem = f"Cannot write to {folder.absolute()}: {error.strerror}."
        raise ConfigError(f"{problem}\n  Fix: {fix}") from None


def import_(
    file: str = Argument(help="A file of `rllib train`, or a trial's params.json."),
    name: str | None = Option(None, help="Which of the file's experiments. Default: the first."),
) -> None:
    """Print an old RLlib experiment as harness YAML. Notes go to standard error."""
    with session() as terminal:
        text, notes = harness.import_experiment(file, name=name)
        print(text, end="", file=terminal.out.file, flush=True)
        for note in notes:
            terminal.err.print(note)


def schema() -> None:
    """Print the JSON Schema of the YAML, for editors."""
    with session() as terminal:
        print(json.dumps(harness.schema(), indent=2), file=terminal.out.file)
