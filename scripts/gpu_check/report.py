"""The JSON file that a user can send. It names no path, host, address or GPU serial."""

import json
import os
import platform
import re
import socket
import sys
from collections.abc import Sequence
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

from harness.hardware import nvml
from harness.hardware.inventory import Machine

_PACKAGES = re.compile(r"harness|ray|numpy|gymnasium|tensorflow|tf.keras|torch|triton|nvidia-.*")
_PRIVATE = {
    r"\b[a-z][a-z0-9+]*://\S+": "<address>",
    r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*": "<uuid>",
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "<address>",
    r"\b[0-9a-f]{4}(::?[0-9a-f]{1,4}){1,7}\b": "<address>",
    r"\b(host|hostname)=\S+": "host=<host>",
}
_NAME = r"[^\s'\"`:,;()\]/\\]+"
_ROOT = r"<path>|(?<!\w)(~|\.\.?|\$\w+|-[IL](\$\w+)?|[A-Za-z]:)?"
_PATH = re.compile(rf"({_ROOT})([/\\]+{_NAME}( (?=\w){_NAME}){{0,3}}(?=[/\\]))*[/\\]+{_NAME}")
"""A name may have spaces if more of the path follows it."""


class Report:
    """Written again after each step, so a machine that hangs still leaves one."""

    def __init__(
        self, path: Path, framework: str, is_rehearsal: bool, steps: Sequence[str], scratch: Path
    ) -> None:
        self._path, self._scratch = path, scratch
        self._steps: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in steps}
        self._facts = {
            "date": date.today().isoformat(),
            "framework": framework,
            "rehearsal": is_rehearsal,
            **_hardware(),
            "versions": _versions(),
        }

    @property
    def failures(self) -> int:
        return sum(step["status"] == "failed" for step in self._steps.values())

    def add(
        self, name: str, status: str, seconds: float, detail: str, figures: dict[str, Any]
    ) -> None:
        detail = anonymous(detail, [self._scratch])
        self._steps[name] = {
            "status": status,
            "seconds": round(seconds, 1),
            "detail": detail,
            "figures": figures,
        }
        self.write()

    def write(self) -> None:
        steps = [{"name": name, **step} for name, step in self._steps.items()]
        passed = all(step["status"] == "ok" for step in steps)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        document = {"ok": passed, **self._facts, "steps": steps}
        self._path.write_text(json.dumps(document, indent=2) + "\n")


def anonymous(text: str, folders: Sequence[Path] = ()) -> str:
    """Keeps only the file names of code and libraries, which a traceback needs."""
    known = {*folders, Path.home(), Path.cwd(), Path(sys.prefix), Path(__file__).parents[2]}
    # A pattern cannot tell where a path with spaces ends, so the known ones go first.
    for folder in sorted(map(str, known - {Path("/")}), key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "<path>", text)
    for pattern, replacement in _PRIVATE.items():
        text = re.sub(pattern, replacement, text)
    text = _PATH.sub(_file_name, text)
    host = socket.gethostname().partition(".")[0]
    text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(host)}(\.[\w-]+)*(?![A-Za-z0-9])", "<host>", text)
    user = os.environ.get("USER", "")
    is_generic = user in ("", "root", "harness")
    return text if is_generic else re.sub(rf"\b{re.escape(user)}\b", "<user>", text)


def _file_name(path: re.Match[str]) -> str:
    name = path[0].rpartition("/")[2]
    return name if re.search(r"\.(py|cc|h|so[.\d]*)$", name) else "<path>"


def _hardware() -> dict[str, Any]:
    machine, error = Machine(), None
    try:
        gpus, _ = nvml.visible_gpus()
    except nvml.DriverError as failure:
        gpus, error = [], str(failure)
    return {
        "gpus": [
            {
                "name": gpu.name,
                "compute_capability": gpu.capability and gpu.capability / 10,
                "memory_mib": gpu.memory and gpu.memory >> 20,
                "cuda_cores": gpu.cores,
            }
            for gpu in gpus
        ],
        "driver": gpus[0].driver if gpus else None,
        "driver_error": error,
        "platform": "WSL2" if machine.is_wsl else "Linux",
        "container": machine.is_container,
        "cpu_cores": machine.cores(),
    }


def _versions() -> dict[str, str]:
    # Of two installations of one package, the first on the path is the one in use.
    installed = reversed(list(metadata.distributions()))
    found = {(each.name or "").lower(): each.version for each in installed}
    ours = {name: found[name] for name in sorted(found) if _PACKAGES.fullmatch(name)}
    return {"python": platform.python_version(), **ours}
