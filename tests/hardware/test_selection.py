"""Which of several GPUs a run uses, and in what order."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import harness
from harness.hardware import inspect
from harness.hardware.gpu_smoke_runner import KernelRun
from harness.plan.resources import GIB
from tests.hardware.conftest import FakeGpu
from tests.support import ROOT, USERS_ENVIRONMENT

WORKS = KernelRun("", 13000, ["sm_75", "sm_80", "sm_86"], ["cuda:0"], True)
NO_KERNELS = KernelRun("no kernel image is available", 13000, WORKS.architectures, ["cuda:0"])
GT_1030 = FakeGpu("GT 1030", 2 * GIB, (6, 1), cores=384)
T400 = FakeGpu("T400", 4 * GIB, (7, 5), cores=384)
RTX_3060 = FakeGpu("RTX 3060", 12 * GIB, (8, 6), cores=3584)
RTX_3080 = FakeGpu("RTX 3080", 10 * GIB, (8, 6), cores=8704)
BUSY_4090 = FakeGpu("RTX 4090", 24 * GIB, (8, 9), cores=16384, used=23 * GIB)
T1000 = FakeGpu("T1000", 8 * GIB, (7, 5), cores=896)
A100 = FakeGpu("A100", 80 * GIB, (8, 0), cores=6912)


@pytest.mark.parametrize(
    ("gpus", "kept", "warning"),
    [
        ([GT_1030, RTX_3060], ["RTX 3060"], "GPU 0 (GT 1030) is left out. The driver lists"),
        ([T400, RTX_3060], ["RTX 3060"], "GPU 0 (T400) is left out: it has 4.0 GiB of memory"),
        ([RTX_3060, BUSY_4090], ["RTX 3060"], "GPU 1 (RTX 4090) is left out: it has 1.0 GiB free"),
        ([("lost",), RTX_3060], ["RTX 3060"], "GPU 0 is left out. NVML says: GPU is lost"),
        ([T400, BUSY_4090], ["T400"], "CUDA_VISIBLE_DEVICES=1 trains on it"),
        ([RTX_3060, RTX_3080], ["RTX 3080", "RTX 3060"], None),
        ([("8 GiB", 8 * GIB), ("24 GiB", 24 * GIB)], ["24 GiB", "8 GiB"], None),
        ([T1000, A100], ["A100"], "GPU 0 (T1000) is left out: it has 896 CUDA cores"),
        ([RTX_3080, A100], ["A100", "RTX 3080"], None),
        ([replace(BUSY_4090, used=21 * GIB), RTX_3060], ["RTX 3060", "RTX 4090"], None),
        ([T400, T400], ["T400", "T400"], None),
        ([BUSY_4090], ["RTX 4090"], None),
    ],
)
def test_which_gpus_are_kept_strongest_first(machine, driver, gpus, kept, warning):
    names = [each.name if isinstance(each, FakeGpu) else each[0] for each in gpus]
    driver(gpus, kernel=dict.fromkeys(names, WORKS) | {"GT 1030": NO_KERNELS})
    inventory = inspect("required", "torch", machine())
    assert [gpu.name for gpu in inventory.gpus] == kept
    assert [warning in text for text in inventory.gpu_warnings] == [True] * bool(warning)


def test_when_all_fail_each_has_its_own_cause_and_fix(machine, driver):
    full = KernelRun("CUDA error: out of memory", 13000, WORKS.architectures, ["cuda:0"])
    driver([GT_1030, RTX_3060], kernel={"GT 1030": NO_KERNELS, "RTX 3060": full})
    expected = r"(?s)lists GT 1030.*Use tensorflow.*lists RTX 3060.*The GPU is full"
    with pytest.raises(harness.HardwareError, match=expected):
        inspect("auto", "torch", machine())


def test_the_plan_names_the_strongest_and_shows_ray_only_the_good_ones(machine, driver):
    kernel = {"GT 1030": NO_KERNELS, "RTX 3060": WORKS, "RTX 3080": WORKS}
    driver([GT_1030, RTX_3060, RTX_3080], kernel=kernel)
    found = harness.check(overrides=["resources.gpu=required"])
    assert found["plan"]["gpu_variables"] == {"CUDA_VISIBLE_DEVICES": "GPU-2abc,GPU-1abc"}
    assert (found["plan"]["num_gpus"], found["plan"]["choices"][0]["value"]) == (
        2,
        "1 GPU (RTX 3080)",
    )
    assert any("GPU 0 (GT 1030) is left out" in text for text in found["warnings"])


@pytest.mark.ray
def test_real_ray_gives_a_lone_trial_the_first_gpu_of_the_plan():
    program = """
import json, os, tempfile, ray
from dataclasses import replace
from pathlib import Path
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Within
from harness.cluster import local
from tests.plan.test_plan import plan_for

plan = plan_for(cores=1, gpus=2, shared=0.25)
plan, seen = replace(plan, gpu_variables={"CUDA_VISIBLE_DEVICES": "GPU-strong,GPU-weak"}), []
with tempfile.TemporaryDirectory() as logs, local.private_ray(plan, Path(logs)):
    for share in (1, 0.5):
        group = ray.util.placement_group([{"CPU": 1, "GPU": share}])
        task = ray.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        task = task.options(num_gpus=share, scheduling_strategy=Within(group))
        seen.append(ray.get(task.remote()))
        ray.util.remove_placement_group(group)
print(json.dumps(seen))"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=USERS_ENVIRONMENT,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["GPU-strong"] * 2
