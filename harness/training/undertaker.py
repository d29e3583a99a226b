"""A program: if its input closes empty, ends what is left of one private Ray, and its folder.

Usage: undertaker.py TEMP_FOLDER. Ray's daemons die with a killed driver, but its agents, and any
worker that was just starting, would go on calling them for minutes. Each has the folder, which no
other Ray uses, in its arguments.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def end_users_of(folder: str) -> None:
    for arguments in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            line = arguments.read_bytes()
            if b"/ray/" in line and os.fsencode(f"={folder}/session_") in line:
                os.kill(int(arguments.parent.name), signal.SIGKILL)


if __name__ == "__main__":
    if not sys.stdin.read():
        for _ in range(3):
            time.sleep(0.5)
            end_users_of(sys.argv[1])
        shutil.rmtree(sys.argv[1], ignore_errors=True)
