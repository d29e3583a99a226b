"""The Ray that the tests share. Starting one for each run would take most of their time."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from harness import backends, environ
from harness.cluster import local
from harness.plan import Plan
from tests.support import FRAMEWORKS, ROOT

CPUS = 4


@contextmanager
def running(logs):
    from ray._private import services

    def start_raylet(*arguments, stock=services.start_raylet, **options):
        program = str(Path(__file__).with_name("fork_server.py"))
        is_worker = lambda each: str(each).endswith("default_worker.py")  # noqa: E731
        return stock(*(program if is_worker(each) else each for each in arguments), **options)

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # A socket's path must be short.
        environ.updated(
            backends.ENVIRONMENT[FRAMEWORKS[-1]]
            | {"FORK_SERVER": f"{folder}/socket", "PYTHONPATH": str(ROOT)}
            # A worker that started ahead would be in an earlier test's working directory.
            | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        ),
        subprocess.Popen([sys.executable, "-Pm", "tests.fork_server", FRAMEWORKS[-1]]) as server,
        mock.patch.object(services, "start_raylet", start_raylet),
    ):
        try:
            with local.private_ray(Plan(CPUS, 0, 256 << 20, 1, {}, ()), logs):
                yield
        finally:
            server.kill()


@contextmanager
def lent(plan, *_):
    """In place of `local.private_ray`: the shared one, with only the plan's CPUs left free."""
    from ray.util import placement_group, remove_placement_group

    assert plan.num_cpus < CPUS
    spare = placement_group([{"CPU": CPUS - plan.num_cpus}])
    variables = Path(f"{os.environ['FORK_SERVER']}.json")
    variables.write_text(json.dumps(dict(os.environ)))
    try:
        assert spare.wait(60)
        yield None
    finally:
        variables.unlink()
        remove_placement_group(spare)
