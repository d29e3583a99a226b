"""A program that cleans up a private Ray after its driver has been killed.

Usage: reaper.py TEMP_FOLDER SOCKET_FOLDER. If its input closes with nothing written, it kills that
Ray's processes and deletes the folders. Ray's daemons die with the driver, but its agents would go
on calling them for minutes. The processes are recognised by the first folder, which no other Ray
uses: each has it in its arguments or among its open files.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def uses_folder(process: Path, folder: str) -> bool:
    arguments, session = os.fsdecode((process / "cmdline").read_bytes()), f"{folder}/session_"
    if not (arguments.startswith("ray::") or "/ray/" in arguments):
        return False
    files = (os.path.realpath(link) for link in (process / "fd").iterdir())
    return f"={session}" in arguments or any(file.startswith(session) for file in files)


def end_leftovers(folder: str) -> None:
    for each in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if int(each.name) != os.getpid() and uses_folder(each, os.path.realpath(folder)):
                os.kill(int(each.name), signal.SIGKILL)


if __name__ == "__main__" and not sys.stdin.read():
    for _ in range(3):
        end_leftovers(sys.argv[1])
        for own in sys.argv[1:]:
            shutil.rmtree(own, ignore_errors=True)
        time.sleep(0.2)
