"""TensorFlow's learner on a second device. It moves what a GPU cannot run to the CPU in silence."""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import cycle

import pytest

from tests.placement.models import ALGORITHMS, MODELS, config_of, with_custom
from tests.support import ROOT, USERS_ENVIRONMENT, write

pytestmark = [
    pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow"),
    pytest.mark.parametrize("framework", ["tensorflow"]),
]
KINDS = [each for each in MODELS if each not in ("dense", "central critic", "attention")]
"""The layers of those three are in the others too."""
# The layers' operations and the losses' do not depend on each other.
CASES = [f"{model} {algorithm}" for model, algorithm in zip(KINDS, cycle(ALGORITHMS))]
STACKED = ["attention", "masked lstm"]
PLANTED = ["PinsAVariable", "UsesCpuOps"]


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placement")
    configs = {name: config_of(*name.rsplit(" ", 1), "tensorflow") for name in CASES}
    configs |= {name: with_custom(f"tensorflow_misplaced.py:{name}") for name in PLANTED}
    for model in STACKED:
        config = config_of(model, "APPO", "tensorflow")
        configs[f"stacked {model}"] = config | {"policies": "per_agent"}
    for name, config in configs.items():
        write(folder, config | {"framework": "tensorflow"}, f"{name}.yaml")
    program = [sys.executable, "-m", "tests.placement.tensorflow_devices", folder]
    result = subprocess.run(
        program, cwd=ROOT, env=USERS_ENVIRONMENT, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stderr

    def report_of(name):
        report = json.loads((folder / f"{name}.json").read_text())
        assert "error" not in report, report["error"]
        return report

    return report_of


@pytest.mark.parametrize("name", CASES)
def test_the_whole_update_can_run_on_the_gpu(framework, report_of, name):
    report = report_of(name)
    # The optimiser's step is within the loop, so this shows that the loop's body was read.
    assert "Sqrt" in report["ops"]
    assert (report["variables"], report["pinned"], report["no_gpu_kernel"]) == ([], [], [])


@pytest.mark.parametrize("model", STACKED)
def test_so_can_a_stacks(framework, report_of, model):
    report = report_of(f"stacked {model}")
    assert "Sqrt" in report["ops"] and (report["pinned"], report["no_gpu_kernel"]) == ([], [])


def test_a_planted_variable_is_found(framework, report_of):
    found = report_of("PinsAVariable")["variables"]
    assert found == ["gain:0"]


def test_planted_ops_are_found(framework, report_of):
    report = report_of("UsesCpuOps")
    assert report["no_gpu_kernel"] == ["Eig", "MatMul"]
    assert "Sinh" in report["pinned"]
