import pynvml
import pytest

from harness import HardwareError
from harness.hardware import Gpu, inspect
from harness.hardware.verify import KernelRun

PCI_GPU = {"sys/bus/pci/devices/0/class": "0x030000", "sys/bus/pci/devices/0/vendor": "0x10de"}
WSL_CONTAINER = {"proc/sys/kernel/osrelease": "6.6-microsoft-standard-WSL2", ".dockerenv": ""}


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 8, 4096000),
        ({"sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"}, 8, 4096000),
        ({"sys/fs/cgroup/cpu.max": "50000 100000", "sys/fs/cgroup/memory.max": "999"}, 1, 999),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3, 4096000),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "777",
            },
            2,
            777,
        ),
    ],
)
def test_a_containers_limits_count(machine, files, cores, memory):
    inventory = inspect("none", "torch", machine(files))
    assert (inventory.cores, inventory.memory) == (cores, memory)


def test_auto_says_why_it_takes_the_cpu(machine, driver):
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    inventory = inspect("auto", "torch", machine())
    assert inventory.gpus == ()
    assert "shows no NVIDIA GPU" in inventory.why_no_gpu


def test_required_gives_the_fix_for_this_kind_of_machine(machine, driver):
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with pytest.raises(
        HardwareError, match=r"(?s)--gpus all.*driver in Windows.*up train-torch-cpu"
    ):
        inspect("required", "torch", machine(WSL_CONTAINER))


@pytest.mark.parametrize(
    ("error", "files", "fix"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, {}, "Reboot"),
        (pynvml.NVML_ERROR_UNKNOWN, {}, "lost its devices"),
        (pynvml.NVML_ERROR_NO_PERMISSION, {}, "SELinux"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, PCI_GPU, "install the NVIDIA driver"),
    ],
)
def test_a_broken_driver_is_never_a_reason_to_fall_back(machine, driver, error, files, fix):
    driver(error=error)
    with pytest.raises(HardwareError, match=fix):
        inspect("auto", "torch", machine(files))


@pytest.mark.parametrize(
    ("visible", "names"), [(None, "AB"), ("1", "B"), ("GPU-1,0", "BA"), ("0,7,1", "A"), ("", "")]
)
def test_cuda_visible_devices_chooses_the_gpus(machine, driver, monkeypatch, visible, names):
    driver([("A", 100), ("B", None)], kernel=KernelRun(devices=["cuda:0", "cuda:1"], passed=True))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = {"A": Gpu("A", 100, 99, driver="580.65"), "B": Gpu("B", driver="580.65")}
    assert inspect("auto", "torch", machine()).gpus == tuple(gpus[name] for name in names)


def test_a_gpu_without_kernels_is_named(machine, driver):
    driver(
        [("GTX 1080", 100)],
        kernel=KernelRun("CUDA error: no kernel image is available for execution"),
    )
    with pytest.raises(HardwareError, match=r"(?s)lists GTX 1080.*has no kernels for the GPU"):
        inspect("auto", "torch", machine())


def test_a_listed_gpu_that_the_real_framework_cannot_use_is_an_error(
    machine, driver, monkeypatch, framework
):
    driver([("Phantom", 100)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0abc")
    with pytest.raises(HardwareError, match=f"lists Phantom, but {framework} could not run"):
        inspect("auto", framework, machine())
