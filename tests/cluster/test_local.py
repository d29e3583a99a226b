"""What a private Ray gives its workers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, USERS_ENVIRONMENT


@pytest.mark.ray
def test_real_ray_places_the_plans_bundles_and_not_one_more():
    gpus = 2
    line = [sys.executable, "-m", "tests.cluster.placing", str(gpus)]
    env = {k: v for k, v in USERS_ENVIRONMENT.items() if k != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(line, capture_output=True, text=True, env=env, cwd=ROOT, timeout=300)
    assert result.returncode == 0, result.stderr
    for sweep, per_gpu in zip(json.loads(result.stdout.splitlines()[-1]), (1, 3), strict=True):
        assert (sweep["placed"], sweep["one_more"]) == ([True] * per_gpu * gpus, False)
        assert sweep["seen"][0].isdigit() and sweep["seen"][1] == ""


def test_workers_have_the_drivers_priority(shared_ray):
    import ray

    assert ray.get(ray.remote(num_cpus=0)(lambda: os.nice(0)).remote()) == os.nice(0)
