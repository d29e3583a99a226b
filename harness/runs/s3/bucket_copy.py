"""A temporary copy of a run in a bucket, for reading. A process has one for each address.

Results and checkpoints are downloaded when they are first read, and logs never are.
"""

import atexit
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from harness.runs.s3.mirror import S3Mirror

_ON_DEMAND = re.compile(r"tune/[^/]+/(checkpoint_[^/]+(?=/)|result\.json$)")
_NEVER_READ = re.compile(
    r"(logs|wandb)/|mlflow\.db$|report\.html$|tune/(?![^/]+/(changes\.json|stopped_early)$)"
)


class _Copy:
    def __init__(self, address: str) -> None:
        self._bucket = S3Mirror(address)
        self.path = Path(tempfile.mkdtemp(prefix="harness-run-")).resolve()
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self._listed: dict[str, str] = {}
        self._versions: dict[str, str] = {}
        """The version of each file in the bucket, and of each that has been downloaded."""
        self._awaited: dict[Path, list[str]] = defaultdict(list)

    def update(self) -> None:
        """Follow the bucket, where the run may have gone on."""
        versions = self._bucket.versions()
        self._awaited.clear()
        for name in [each for each, had in self._versions.items() if versions.get(each) != had]:
            (self.path / name).unlink(missing_ok=True)
            del self._versions[name]
        for folder in self.path.glob("tune/*/checkpoint_*"):
            if not any(folder.iterdir()):
                folder.rmdir()
        self._listed = versions
        for name in sorted(versions.keys() - self._versions.keys()):
            if part := _ON_DEMAND.match(name):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                self._awaited[self.path / part[0]].append(name)
            elif not _NEVER_READ.match(name):
                self._download(name)

    def fetch(self, part: Path) -> None:
        if not all(map(self._download, self._awaited.get(part, ()))):
            shutil.rmtree(part, ignore_errors=True)  # A newer checkpoint has replaced it.
        self._awaited.pop(part, None)

    def _download(self, name: str) -> bool:
        if is_there := self._bucket.download(name, self.path):
            self._versions[name] = self._listed[name]
        return is_there


_copies: dict[str, _Copy] = {}


def of(address: str) -> Path:
    """The copy's folder, brought up to date."""
    if address not in _copies:
        _copies[address] = _Copy(address)
    _copies[address].update()
    return _copies[address].path


def holds(path: Path) -> bool:
    return any(path.is_relative_to(each.path) for each in _copies.values())


def fetch(part: Path) -> None:
    """Call before reading a checkpoint's folder or a trial's results, wherever they are."""
    for each in _copies.values():
        each.fetch(part)
