"""Creates a run directory, and writes its files."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from harness import usercode
from harness.config.document import map_references
from harness.errors import ConfigError


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is in use, and a run is never overwritten. Choose another --out.")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def create(cls, name: str, out: Path | None) -> "RunDirectory":
        """`out` exactly, or else a new folder under runs/."""
        stem = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] or "run"
        first = Path("runs", f"{stem}-{datetime.now():%Y%m%d-%H%M%S}")
        for attempt in itertools.count(1):
            path = out or (first if attempt == 1 else first.with_name(f"{first.name}-{attempt}"))
            if out:
                check_unused(out)
            try:
                path.mkdir(parents=True, exist_ok=True)
                # Of two processes that want one folder, only one can make this.
                (path / "logs").mkdir()
                return cls(path.resolve())
            except OSError as error:
                if not (path / "logs").exists():
                    raise ConfigError(f"Cannot create {path}: {error.strerror}.") from None
        raise AssertionError

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def write_experiment(self, tree: dict[str, Any], files: Mapping[str, Sequence[Path]]) -> None:
        """Copy the source files of each reference, and point the experiment at the copies."""
        folders: dict[Path, Path] = {}
        moved = {}
        for reference, sources in sorted(files.items()):
            if file := usercode.file_of(reference):
                root = usercode.import_root(file)
                folder = folders.setdefault(root, Path("source", str(len(folders) or "")))
                for source in sources:
                    target = self.path / folder / source.relative_to(root)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
                name = reference.rpartition(":")[2]
                moved[reference] = f"{folder / file.relative_to(root)}:{name}"
        tree = map_references(tree, lambda reference: moved.get(reference, reference))
        text = yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        (self.path / "experiment.yaml").write_text(text, encoding="utf-8")

    def write_json(self, name: str, content: Any) -> None:
        """Replace a file in one step, so that a reader never sees half of it."""
        draft = self.path / f".{name}.tmp"
        draft.write_text(json.dumps(content, indent=2, default=str) + "\n")
        os.replace(draft, self.path / name)


class _Dumper(yaml.SafeDumper):
    """Quotes a string such as 1e5, which our reader would take for a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+([eE][-+]?\d+)?$"), list("-+0123456789.")
)
