"""Finds the runs below a folder."""

import os
from collections import deque
from pathlib import Path

from harness.runs.directory import is_run

_VIRTUAL_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def find_runs(folder: Path) -> list[Path]:
    """The runs at or below a folder, sorted. Some may be damaged, or too new to be opened yet.

    Links are followed, so a run may lie outside the folder. Each run is listed once.
    """
    runs, top = [], os.path.realpath(folder)
    seen = set(map(str, Path(top).parents))
    queue = deque([(os.fspath(folder), top)])
    while queue:
        path, real_path = queue.pop()
        if real_path in seen:
            continue
        seen.add(real_path)
        entries = _entries(path)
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


def _entries(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:
        return {}
