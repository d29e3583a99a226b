"""The command that starts a project."""

import itertools
import os
import shlex
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness import invocation
from harness.cli.session import session
from harness.cli.tables import show_warnings
from harness.config.document import native_path
from harness.errors import ConfigError
from harness.runs import atomic

_ENVIRONMENT, _EXPERIMENT, _SCHEMA = "rendezvous.py", "experiment.yaml", "experiment.schema.json"
_PURPOSES = {
    _ENVIRONMENT: "a small multi-agent environment, to change or replace",
    _EXPERIMENT: "what to train, and for how long",
    _SCHEMA: "the settings, for your editor's completion",
}
_COMPOSE_FOLDER = Path("user")
"""The folder of the checkout that the Compose services mount for the user's own files."""


def init(
    folder: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR]", help="Where to write it. Default: here, or in Docker user/."
        ),
    ] = None,
) -> None:
    """Start a project: a small environment, and an experiment.yaml that trains as it stands."""
    with session() as terminal:
        default = _COMPOSE_FOLDER if invocation.is_compose() else Path()
        path = default if folder is None else native_path(folder)
        _check_folder(path)
        _write_all(path, _starter_files())
        terminal.out.print(_next_steps(path), soft_wrap=True)
        if invocation.is_compose() and not _outlives_the_container(path):
            lost = f"{path} is inside the container, and goes with it. Name a folder in user/."
            show_warnings(terminal.err, [lost])


def _starter_files() -> dict[str, bytes]:
    starter = resources.files("harness.starter")
    copied = {name: (starter / name).read_bytes() for name in (_ENVIRONMENT, _EXPERIMENT)}
    return copied | {_SCHEMA: atomic.as_json(harness.schema())}


def _check_folder(folder: Path) -> None:
    example = _COMPOSE_FOLDER / "NAME" if invocation.is_compose() else "DIR"
    another = f"{invocation.command()} init {example}"
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest):
        raise ConfigError(f"{nearest} is not a folder. Name one: {another}")
    if taken := [str(folder / name) for name in _PURPOSES if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"Nothing was written, as it would overwrite {', '.join(taken)}.\n"
            f"  Fix: move {'them' if len(taken) > 1 else 'it'}, or name another folder: {another}"
        )


def _outlives_the_container(folder: Path) -> bool:
    """Whether a folder is in user/, or in another folder or volume that is mounted."""
    folder = folder.resolve()
    is_mounted = any(map(os.path.ismount, (folder, *folder.parents)[:-1]))
    return is_mounted or folder.is_relative_to(_COMPOSE_FOLDER.resolve())


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    """Write every file, or leave none, so that the command can be tried again."""
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        for path in written:
            with suppress(OSError):
                path.unlink()
        fix = invocation.choose(
            f"name a folder in {_COMPOSE_FOLDER}/, and check that it belongs to user "
            f"{os.getuid()}, who runs the container. HOST_UID in .env chooses that user.",
            "name a folder that you can write to.",
        )
        raise ConfigError(
            f"Cannot write to {folder.absolute()}: {error.strerror}.\n  Fix: {fix}"
        ) from None


def _next_steps(folder: Path) -> str:
    width = max(len(str(folder / name)) for name in _PURPOSES)
    files = [f"  {folder / name!s:{width}}  {purpose}" for name, purpose in _PURPOSES.items()]
    # A path that begins with a dash would be read as an option.
    experiment = shlex.quote("./" * str(folder).startswith("-") + str(folder / _EXPERIMENT))
    names = ("runs/first" + f"-{number}" * (number > 1) for number in itertools.count(1))
    run = next(name for name in names if not os.path.lexists(name))
    commands = [
        f"  {invocation.command()} {arguments}"
        for arguments in (f"train {experiment} --out {run}", f"evaluate {run} --video {run}.gif")
    ]
    return "\n".join(["Wrote:", *files, "", "Train it, then score and film the policy:", *commands])
