"""The doctor's checks, on fake drivers and the real Docker engine."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from harness import usercode
from harness.cluster import doctor
from harness.events import RunListener
from harness.hardware import verify
from harness.hardware.advice import UNKNOWN, known_fix
from harness.hardware.docker_probe import Engine, EngineError, ProbeResult
from harness.hardware.nvml import GpuMonitor
from harness.hardware.verify import KernelRun
from harness.plan.resources import GIB, TrialPlan
from harness.plan.trial import TrialSpec
from tests.support import FRAMEWORKS, ROOT, USERS_ENVIRONMENT, experiment

WSL = {"proc/sys/kernel/osrelease": "6.6-microsoft-standard-WSL2"}
CONTAINER = {".dockerenv": ""}
RTX = ("RTX 4090", 24 * GIB, (8, 9))
WORKS = KernelRun("", 13000, ["sm_80", "sm_86"], ["cuda:0"], True)


def examine(machine, **options):
    found = doctor.Doctor(FRAMEWORKS[0], machine=machine, **options).examine(RunListener())
    return [f"{link['name']} {link['status']}" for link in found["links"]], found


@pytest.fixture
def engine():
    try:
        return Engine()
    except EngineError:
        pytest.skip("no Docker engine answers")


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (
            'could not select device driver "nvidia" with capabilities: [[gpu]]',
            "nvidia-ctk runtime",
        ),
        ("failed to discover GPU vendor from CDI: no known GPU vendor found", "Container Toolkit"),
        ("CDI device injection failed: unresolvable CDI devices", "nvidia-ctk cdi generate"),
        ("WSL environment detected but no adapters were found", "works in Windows"),
        ("load library failed: libnvidia-ml.so.1", "install the NVIDIA driver"),
        ("unsatisfied condition: cuda>=12.5", "Update the NVIDIA driver"),
        ("Driver/library version mismatch", "Reboot"),
        ("Failed to initialize NVML: Unknown Error", "daemon-reload"),
        ("NVML: Insufficient Permissions", "SELinux"),
        ("GPU access blocked by the operating system", "wsl --update"),
        ("Error 500: named symbol not found", "1.14.4"),
        (
            "Error 804: forward compatibility was attempted on non supported HW",
            "older than the image",
        ),
        ("CUDA error: no kernel image is available", "has no kernels"),
        ("exec /opt/entrypoint.sh: no such file or directory", "line endings"),
        ("CUDA_ERROR_INVALID_PTX", "framework: torch"),
        ("PTX version 8.5 does not support target 'sm_120'", "framework: torch"),
        ("Cannot dlopen some GPU libraries", "and-cuda"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "libcuda"),
        ("CUDA does not start. Error 999: unknown error", "modprobe nvidia_uvm"),
        ("bpf_prog_query(BPF_CGROUP_DEVICE) failed: operation not permitted", "no-cgroups"),
        ("RuntimeError: Failed to find C compiler.", "apt install gcc"),
    ],
)
def test_each_known_error_has_its_fix_and_is_in_the_manual(machine, text, fix):
    assert fix in known_fix(text, machine())
    rows = (ROOT / "docs/troubleshooting.md").read_text().split("`")[1::2]
    assert any(len(quoted) > 12 and quoted in text for quoted in rows)


def test_the_fix_is_for_this_kind_of_machine(machine, driver):
    assert "reboot" in known_fix("unsatisfied condition: cuda>=", machine())
    assert "in Windows" in known_fix("unsatisfied condition: cuda>=", machine(WSL))
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    links, found = examine(machine(WSL))
    assert (links, found["ok"], found["platform"]) == (["driver broken"], False, "WSL2")
    assert "no /dev/dxg" in found["links"][0]["fix"]
    driver(error=UnicodeDecodeError("utf-8", b"\xf8", 0, 1, ""))
    assert "Driver 555" in examine(machine({"dev/dxg": ""}))[1]["links"][0]["fix"]


def test_the_real_engine_refuses_a_gpu_that_it_lacks(machine, driver, engine, monkeypatch):
    if subprocess.run("command -v nvidia-ctk", shell=True, capture_output=True).returncode == 0:
        pytest.skip("this engine may have a GPU")
    driver([RTX])
    # A host needs no framework for this.
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    monkeypatch.setattr(Engine, "our_image", lambda *_: None)
    links, found = examine(machine())
    assert links == ["driver ok", "docker ok", "container broken"]
    assert "could not select device driver" in found["links"][-1]["detail"]
    assert "nvidia-ctk runtime configure" in found["links"][-1]["fix"]
    assert not engine._client.images.list("harness-probe")


@pytest.mark.parametrize(("asked", "service"), [(None, "train"), ("torch", "train-torch")])
def test_with_no_image_the_fix_builds_the_one_that_was_asked_for(
    machine, driver, engine, monkeypatch, asked, service
):
    driver([RTX])
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    monkeypatch.setattr(Engine, "our_image", lambda *_: None)
    monkeypatch.setattr(Engine, "run", lambda *_: ProbeResult("executable file not found"))
    found = doctor.Doctor(asked, machine=machine()).examine(RunListener())
    assert f"`docker compose build {service}`" in found["links"][-1]["fix"]


def test_an_engine_that_does_not_answer(machine, driver, monkeypatch, tmp_path):
    driver([RTX])
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setattr(usercode, "is_installed", lambda name: False)
    links, found = examine(machine(WSL))
    assert links == ["driver ok", "docker broken"]
    assert "Start Docker Desktop" in found["links"][-1]["fix"]


@pytest.mark.parametrize(
    ("kernel", "last", "fix"),
    [
        (WORKS, ["libraries ok", "kernel ok", "ray ok"], None),
        (KernelRun("Error 500: named symbol not found"), ["libraries broken"], "Docker Desktop"),
        (KernelRun("Cannot dlopen some GPU libraries", 12050), ["libraries broken"], "and-cuda"),
        (
            KernelRun("?", 13000, ["sm_100"], ["cuda:0"]),
            ["libraries ok", "kernel broken"],
            "no kernels",
        ),
    ],
)
def test_the_host_shows_what_the_doctor_in_the_image_finds(
    machine, driver, engine, monkeypatch, kernel, last, fix
):
    driver([RTX], kernel=kernel)
    monkeypatch.setattr(doctor, "hold_a_gpu", lambda *_: ("GPU-0abc", WORKS))
    links, inside = examine(machine(CONTAINER))
    assert links == ["driver ok", "docker skipped", "container ok", *last]

    (machine().root / ".dockerenv").unlink()
    monkeypatch.setattr(Engine, "our_image", lambda *_: "harness-torch")
    monkeypatch.setattr(Engine, "run", lambda *_: ProbeResult(None, json.dumps(inside)))
    links, found = examine(machine())
    assert (links, found["ok"]) == (["driver ok", "docker ok", "container ok", *last], fix is None)
    assert fix is None or fix in found["links"][-1]["fix"]


@pytest.mark.ray
def test_a_real_ray_actor_holds_the_first_of_the_chosen_gpus():
    program = (
        "from harness.cluster.doctor import Gpu, hold_a_gpu\n"
        "gpus = [Gpu('strong', number=5), Gpu('weak', number=3)]\n"
        f"held, run = hold_a_gpu(gpus, {FRAMEWORKS[0]!r}, 'cpu'); print(held, run.passed)"
    )
    env = USERS_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "3,4,5"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=env
    )
    assert result.stdout.splitlines()[-1:] == ["5 True"], result.stderr


def test_a_container_with_no_gpu_explains_dockers_refusal(machine, monkeypatch):
    monkeypatch.setenv("HARNESS_DOCKER_REFUSAL", 'could not select device driver "nvidia"')
    links, found = examine(machine(CONTAINER))
    assert links == ["docker ok", "container broken"]
    assert "nvidia-ctk runtime configure" in found["links"][-1]["fix"]
    monkeypatch.setenv("HARNESS_DOCKER_REFUSAL", "something new")
    last = examine(machine(CONTAINER))[1]["links"][-1]
    assert "something new" in last["detail"] and last["fix"] == UNKNOWN


def test_the_command_exits_3_with_one_json_document(cli):
    result = cli("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    found = json.loads(result.stdout)
    assert (result.returncode, found["links"][-1]["fix"]) == (3, "Unset CUDA_VISIBLE_DEVICES.")
    assert any("set and empty" in warning for warning in found["warnings"])


def test_small_shared_memory_and_bad_result_folders_get_warnings(machine, tmp_path):
    mounts = {"proc/self/mounts": "overlay / overlay rw 0 0\nC:\\134 /work\\040space 9p rw 0 0"}
    small, *_, drive = verify.machine_warnings(Path("/work space/runs"), machine(WSL | mounts))
    assert "only 0 MiB" in small and "Windows drive" in drive
    assert "Windows drive" in verify.machine_warnings(Path("/mnt/c/runs"), machine())[-1]
    (tmp_path / "file").touch()
    assert "cannot be written" in verify.machine_warnings(tmp_path / "file/runs", machine())[-1]


@pytest.mark.parametrize(
    ("capability", "warned"), [((8, 9), False), ((12, 0), True), ((6, 1), True)]
)
def test_a_gpu_that_the_wheel_has_no_kernels_for_gets_a_warning(
    machine, driver, capability, warned
):
    driver([("GeForce", GIB, capability)])
    gpus = verify.take_inventory("auto", machine()).gpus
    assert bool(verify.kernel_warnings(gpus, "torch", WORKS)) == warned


@pytest.mark.parametrize(
    ("visible", "memory"), [(None, 10), ("0", 10), ("MIG-1abc", 20), ("1", 80)]
)
def test_a_mig_gpu_counts_as_the_instance_that_cuda_would_give(
    machine, driver, monkeypatch, visible, memory
):
    driver([("A100", None, (8, 0), None, [("MIG 1g", 10), ("MIG 2g", 20)]), ("A100", 80)])
    found = machine()
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.memory for gpu in verify.take_inventory("auto", found).gpus] == [memory]


def test_the_monitor_reads_the_trials_own_gpu_and_leaves_out_missing_figures(driver, monkeypatch):
    load = [80]
    driver([("WSL2", 4 << 20), ("Linux", 8 << 20, None, load)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu_monitor = GpuMonitor()
    for load[0], readings in ((80, 1), (20, 2)):
        count = len(gpu_monitor._readings)
        while len(gpu_monitor._readings) < count + readings:
            time.sleep(0.01)
    gpu_monitor.close()
    figures = gpu_monitor.drain()
    assert 20 < figures["utilisation"] < 80 and figures["memory_mib"] == 4
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (gpu_monitor := GpuMonitor()).close()
    assert gpu_monitor.drain() == {"memory_mib": 2}


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried",
        "OOM when allocating tensor on /job:localhost/device:GPU:0 by allocator GPU_0_bfc",
        "{{function_node __wrapped__Mul_device_/task:0/device:GPU:0}} failed to allocate memory",
    ],
)
def test_running_out_of_gpu_memory_names_the_settings(text):
    from harness.probing.probe import probe_env
    from harness.training.tune.trainable import failure

    settings = experiment(training={"minibatch_size": 9000})
    spec = TrialSpec(settings, probe_env(settings), TrialPlan(gpus=0.25, gpu_memory=2 * GIB), 0)
    advice = failure(RuntimeError(text), spec)
    assert "lower training.minibatch_size" in advice
    assert "raise resources.gpus_per_trial from 0.25, which allows 2.0 GiB" in advice
    on_host = text.replace("GPU_0_bfc", "cpu").replace("GPU", "CPU").replace("CUDA", "host")
    assert "The GPU ran out" not in failure(RuntimeError(on_host), spec)
