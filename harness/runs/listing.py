"""Finds the runs below a folder."""

import os
from collections import deque
from pathlib import Path

from harness.runs.directory import is_run

_VIRTUAL_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def find_runs(folder: Path, warnings: list[str] | None = None) -> list[Path]:
    """The runs at or below a folder, sorted. Some may be damaged, or too new to be opened yet.

    Links are followed, so a run may lie outside the folder. Each run is listed once.
    A folder that cannot be read is skipped, and noted in `warnings`.
    """
    runs, top = [], os.path.realpath(folder)
    seen = set(map(str, Path(top).parents))
    queue = deque([(os.fspath(folder), top)])
    while queue:
        path, real_path = queue.pop()
        if real_path in seen:
            continue
        seen.add(real_path)
        try:
            with os.scandir(path) as listed:
                entries = {entry.name: entry for entry in listed}
        except OSError as error:
            if warnings is not None:
                warnings.append(f"Cannot read {path}: {error.strerror}.")
            continue
        if is_run(entries):
            runs.append(Path(path))
        elif _VIRTUAL_ENVIRONMENT.isdisjoint(entries):
            for name, entry in sorted(entries.items()):
                if name.startswith(".") or name == "node_modules" or not os.path.isdir(entry):
                    continue
                if entry.is_symlink():  # Links go last, so that a run is listed by its own name.
                    queue.appendleft((entry.path, os.path.realpath(entry)))
                else:
                    queue.append((entry.path, os.path.join(real_path, name)))
    return sorted(runs)
