"""The suggested fix matches the failure, and its commands work in the user's set-up."""

import sys

import pynvml
import pytest

from harness import ConfigError, backends, usercode
from harness.checks import tracking
from harness.hardware import inspect
from harness.hardware.advice import UNKNOWN, known_fix
from harness.hardware.gpu_smoke_runner import KernelRun
from harness.hardware.verify import GpuCheckError
from harness.plan.resources import GIB
from tests.support import experiment

WSL = {"proc/sys/kernel/osrelease": "6.6-microsoft-standard-WSL2"}
CONTAINER = {".dockerenv": ""}
TENSORFLOW = ["sm_60", "sm_70", "sm_80", "sm_89", "sm_90", "compute_90"]
TORCH = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def broken(machine, driver):
    def broken(text, capability=(8, 9), framework="tensorflow", files=None, **fields):
        built = TENSORFLOW if framework == "tensorflow" else TORCH
        run = KernelRun(text, 13000, built, ["gpu:0"], **fields)
        driver([("GeForce", 8 * GIB, capability)], kernel=run)
        with pytest.raises(GpuCheckError) as raised:
            inspect("required", framework, machine(files))
        return raised.value

    return broken


@pytest.mark.parametrize("capability", [(8, 9), (12, 0)])
@pytest.mark.parametrize(
    "text",
    [
        "UnknownError: JIT compilation failed.",
        "DNN library initialization failed. Look at the errors above for more details.",
        "cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH: cuDNN version mismatch",
        "CUDA does not start. Error 2: out of memory",
        "OpenBLAS: out of memory",
        "protobuf: unknown error",
    ],
)
def test_an_unknown_failure_shows_its_own_text_and_no_guess(broken, text, capability):
    error = broken("noise\n" * 30 + text, capability)
    assert error.cause.endswith(f"| {text}") and error.fix == UNKNOWN


def test_the_output_line_that_a_fix_is_based_on_is_shown_however_early_it_came(broken):
    error = broken("Cannot dlopen some GPU libraries\n" + "noise\n" * 30)
    assert "| Cannot dlopen" in error.cause and error.cause.count("noise") == 12


def test_an_unknown_driver_error_is_not_told_to_install_the_driver(machine, driver):
    driver(error=pynvml.NVML_ERROR_IRQ_ISSUE)
    with pytest.raises(GpuCheckError, match="Interrupt Request Issue") as raised:
        inspect("auto", "torch", machine())
    assert raised.value.fix == UNKNOWN


def test_unknown_error_from_cuda_and_from_nvml_get_different_fixes(broken):
    text = "CUDA does not start. Error 999: unknown error"
    assert "daemon-reload" not in broken(text).fix and "rmmod nvidia_uvm" in broken(text).fix
    assert "nvidia_uvm` on the host" in broken(text, files=CONTAINER).fix
    fix = broken(text, files=WSL).fix
    assert "wsl --shutdown" in fix and "rmmod" not in fix


def test_a_timeout_says_whether_kernels_were_being_compiled(broken):
    assert "still compiling" in broken("", (12, 0), timed_out=True).fix
    assert "keeps the GPU busy" in broken("", (8, 6), timed_out=True).fix


def test_a_gpu_too_old_for_torch_is_not_told_to_update_its_driver(broken):
    text = "The NVIDIA driver on your system is too old"
    assert "Use tensorflow" in broken(text, (6, 1), "torch").fix
    assert "tensorflow has none either" in broken(text, (5, 2), "torch").fix
    assert "driver 580" in broken(text, (8, 6), "torch").fix


@pytest.mark.parametrize(
    ("command", "files", "wanted", "unwanted"),
    [
        ("docker compose run --rm train", CONTAINER, "docker compose up train-torch", "scripts/"),
        ("scripts/harness", CONTAINER, "FRAMEWORK=torch scripts/harness", "docker"),
        ("", {}, "its `torch` extra", "docker"),
    ],
)
def test_advice_to_switch_framework_fits_how_harness_was_started(
    broken, monkeypatch, command, files, wanted, unwanted
):
    monkeypatch.setenv("HARNESS_COMMAND", command)
    fix = broken("CUDA_ERROR_INVALID_PTX", (12, 0), files=files).fix
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    with pytest.raises(ConfigError) as raised:
        backends.require("torch")
    assert all(wanted in text and unwanted not in text for text in (fix, str(raised.value)))


def test_a_suggested_service_keeps_the_experiment_and_fits_the_machine(broken, monkeypatch):
    monkeypatch.setenv("HARNESS_COMMAND", "docker compose run --rm train-torch")
    monkeypatch.setenv("CONFIG", "user/my file.yaml")
    expected = "`CONFIG='user/my file.yaml' docker compose up train-torch-cpu`"
    assert expected in str(broken("?", framework="torch", files=CONTAINER))
    monkeypatch.setenv("HARNESS_COMMAND", "docker compose run --rm train-cpu")
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    with pytest.raises(ConfigError, match=expected):
        backends.require("torch")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train"], "docker compose up train-cpu"),
        (["train", "user/a b.yaml"], "docker compose run --rm train-cpu train 'user/a b.yaml'"),
        (["resume", "runs/x"], "docker compose run --rm train-cpu resume runs/x"),
    ],
)
def test_a_suggested_service_keeps_the_arguments(broken, monkeypatch, arguments, expected):
    monkeypatch.setenv("HARNESS_COMMAND", "docker compose run --rm train")
    monkeypatch.setattr(sys, "argv", ["/opt/venv/bin/harness", *arguments])
    assert f"`{expected}`" in str(broken("?", files=CONTAINER))


def test_a_missing_tracker_is_named_by_the_package_that_works(machine, monkeypatch):
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    settings = experiment(tracking={"mlflow": True})
    with pytest.raises(ConfigError, match="pip install mlflow-skinny") as raised:
        tracking.check(settings)
    assert sys.executable in str(raised.value)
    monkeypatch.setenv("HARNESS_COMMAND", "docker compose run --rm train")
    with pytest.raises(ConfigError, match=r"Add mlflow-skinny to user/requirements\.txt"):
        tracking.check(settings)


def test_rootless_docker_is_not_told_to_restart_the_system_daemon(machine):
    text = "could not select device driver"
    rootful = machine(CONTAINER | {"proc/self/uid_map": "0 0 4294967295"})
    assert "sudo systemctl restart docker" in known_fix(text, rootful)
    fix = known_fix(text, machine({"proc/self/uid_map": "0 1000 1\n1 100000 65536"}))
    assert "systemctl --user restart docker" in fix and "sudo systemctl" not in fix
