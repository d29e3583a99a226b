"""Imported by the shared Ray's fork server, so that a worker starts as in a test's own Ray."""

import json
import os
from contextlib import suppress

from harness.cluster import ray_patches


def run_worker(arguments, stock=ray_patches.run_worker):
    with suppress(FileNotFoundError), open(os.environ["TESTS_VARIABLES"]) as of_the_command:
        os.environ.update(json.load(of_the_command))
    os.chdir(f"/proc/{os.environ['TESTS_PID']}/cwd")
    ray_patches.reload_environment()
    stock(arguments)


ray_patches.run_worker = run_worker
