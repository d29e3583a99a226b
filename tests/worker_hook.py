"""Makes each worker of the shared Ray start as in a test's own Ray, whether it is forked or not."""

import json
import os
from contextlib import suppress

from harness.processes import last_words


def join_the_test():
    with suppress(FileNotFoundError), open(os.environ["TESTS_VARIABLES"]) as of_the_command:
        os.environ.update(json.load(of_the_command))
    os.chdir(f"/proc/{os.environ['TESTS_PID']}/cwd")
    last_words.leave()
