"""Runs `harness watch` as a user would."""

import subprocess
from contextlib import contextmanager

from tests.support import USERS_ENVIRONMENT, command, free_port


@contextmanager
def watching(folder, *options, **variables):
    """Gives the address that it prints."""
    line = command("watch", folder, "--port", free_port(), *options)
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=USERS_ENVIRONMENT | variables
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0
