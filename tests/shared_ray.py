"""The Ray that the tests share. Starting one for each run would take most of their time."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import backends, environ
from harness.cluster import local
from harness.plan.resources import Plan
from tests.support import FRAMEWORKS, ROOT

CPUS = 4


@contextmanager
def running(logs):
    from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR as HOOK_VARIABLE

    framework = FRAMEWORKS[-1]
    preload = ["harness.training.tune.tuner", f"harness.rllib.{framework}.algorithm"]
    with (
        tempfile.TemporaryDirectory() as folder,
        environ.updated(
            backends.ENVIRONMENT[framework]
            | {"TESTS_PID": str(os.getpid()), "TESTS_VARIABLES": f"{folder}/variables.json"}
            | {"PYTHONPATH": str(ROOT), HOOK_VARIABLE: "tests.worker_hook.join_the_test"}
            # A worker that started ahead would be in an earlier test's working directory.
            | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        ),
        local.private_ray(Plan(CPUS, 0, 256 << 20, 1, {}, ()), logs, tuple, preload, True),
    ):
        yield


@contextmanager
def lent(plan, *_):
    """In place of `local.private_ray`: the shared one, with only the plan's CPUs left free."""
    from ray.util import placement_group, remove_placement_group

    assert plan.num_cpus < CPUS
    spare = placement_group([{"CPU": CPUS - plan.num_cpus}])
    variables = Path(os.environ["TESTS_VARIABLES"])
    variables.write_text(json.dumps(dict(os.environ)))
    try:
        assert spare.wait(60)
        yield None
    finally:
        variables.unlink()
        remove_placement_group(spare)
