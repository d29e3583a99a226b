"""The cause and the fix for each way in which a GPU is known to fail.

A pattern must be narrow enough to mean one thing: no advice is better than wrong advice.
"""

import re

from harness import invocation
from harness.hardware.inventory import Machine

UNKNOWN = (
    "No fix is known for this error, so go by its own text. `scripts/gpu-check` writes a report "
    "that you can send with a question."
)
_NO_KERNELS = "This build of the framework has no kernels for the GPU."
_KNOWN = {
    r"could not select device driver|no known GPU vendor found": (
        "Docker started without the NVIDIA Container Toolkit. {toolkit}"
    ),
    r"bpf_prog_query\(BPF_CGROUP_DEVICE\) failed": (
        "Rootless Docker may not manage device cgroups. On the host, run `{no_cgroups}`."
    ),
    r"unresolvable CDI devices": (
        "No CDI file describes the GPU. On the host, run "
        "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
    ),
    r"no adapters were found": (
        "WSL2 sees no NVIDIA GPU. Check that `nvidia-smi` works in Windows, update the driver "
        "there, and run `wsl --shutdown`."
    ),
    r"load library failed: libnvidia-ml\.so\.1": "The Docker engine cannot see a driver. {driver}",
    r"unsatisfied condition: cuda>=13|driver on your system is too old": (
        "PyTorch's CUDA 13 needs driver 580, and a GTX 16-series or newer GPU. {update} "
        "TensorFlow runs on older ones of both."
    ),
    r"unsatisfied condition: cuda>=": "The image's CUDA is newer than the driver allows. {update}",
    r"(Driver/library|NVML/RM) version mismatch": (
        "The driver was upgraded while it was loaded. {reboot}"
    ),
    r"Error 803|CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|unsupported display driver / cuda driver": (
        "The libcuda that was loaded is not the running driver's. If the driver was upgraded: "
        "{reboot} Otherwise remove any other libcuda, such as a `cuda-compat` package's."
    ),
    r"Error 999|CUDA_ERROR_UNKNOWN|CUDA unknown error": (
        "CUDA often stops working like this after a suspend. {reload}"
    ),
    r"(NVML|NVML says|nvml error): Unknown Error": (
        "If `nvidia-smi` works on the host, a container has lost its devices, as after "
        "`systemctl daemon-reload`: start a new one, and have Docker use CDI or the cgroupfs "
        "driver to prevent it. If it does not: {reboot}"
    ),
    r"(NVML|NVML says|nvml error): Insufficient Permissions": (
        "This user cannot open /dev/nvidia*. `ls -l /dev/nvidia*` shows the group to join, which "
        "in Compose is `group_add`. With SELinux, a service needs `security_opt: [label=disable]`."
    ),
    r"blocked by the operating system": (
        "Windows withholds the GPU from WSL2, which has been reported of data-centre GPUs. Update "
        "the driver, and run `wsl --update` in Windows."
    ),
    r"NVML garbles": "Driver 555 does this under WSL2. Update the NVIDIA driver in Windows.",
    r"Error 500: named symbol not found": (
        "In a container under WSL2, driver 555 and newer need NVIDIA Container Toolkit 1.14.4, or "
        "Docker Desktop 4.31, or newer. Update the one that you use."
    ),
    r"forward compatibility was attempted": (
        "The host's driver is older than the image's CUDA. {update}"
    ),
    r"driver version is insufficient": "The driver is older than the framework's CUDA. {update}",
    r"no kernel image is available": _NO_KERNELS + " docs/docker.md lists the GPUs of each.",
    r"CUDA_ERROR_INVALID_PTX|does not support target 'sm_": (
        "TensorFlow cannot compile for this GPU. {use_torch}"
    ),
    r"Cannot dlopen some GPU libraries": "TensorFlow cannot load its CUDA libraries. {libraries}",
    r"not compiled with CUDA": "This PyTorch is a CPU build. Install one with CUDA.",
    r"Failed to find C compiler|Python\.h: No such file": (
        "Triton needs a C compiler and Python's headers. Run "
        "`sudo apt update && sudo apt install gcc python3-dev`."
    ),
    r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY": (
        "The GPU is full. Stop what is using it, which `nvidia-smi` lists on the host."
    ),
    r"entrypoint\.sh: no such file or directory": (
        "The entrypoint has Windows line endings. Clone the project again from within Linux."
    ),
}
_ARCHITECTURES = {"tensorflow": 60, "torch": 75}
"""The oldest compute capability that the locked version of each framework runs on."""


def known_fix(text: str, machine: Machine) -> str | None:
    fix = next((fix for pattern, fix in _KNOWN.items() if re.search(pattern, text, re.I)), None)
    return fix and fix.format(**_instructions(machine))


def is_known(line: str) -> bool:
    return any(re.search(pattern, line, re.I) for pattern in _KNOWN)


def fix_for_missing_driver(machine: Machine) -> str:
    install = _instructions(machine)["driver"]
    if machine.is_container:
        return (
            "Give the container the GPU, with `docker compose up train` or `docker run --gpus "
            f"all`. If that fails, run `scripts/doctor` on the host. {install}"
        )
    if machine.is_wsl and not machine.has_dxg:
        return (
            "There is no /dev/dxg, through which WSL2 reaches the GPU. In Windows, run `wsl "
            f"--update`, and check that `wsl -l -v` shows version 2. {install}"
        )
    return install


def fix_for_missing_kernels(framework: str, capability: int, machine: Machine) -> str:
    other = "torch" if framework == "tensorflow" else "tensorflow"
    if capability < _ARCHITECTURES[other]:
        return f"{_NO_KERNELS} {other} has none either, so it takes a newer GPU."
    return f"{_NO_KERNELS} {_switch_to(other, machine)}"


def fix_for_timeout(machine: Machine) -> str:
    return (
        "If another program keeps the GPU busy, wait for it. If `nvidia-smi` hangs on the host, "
        f"the driver is stuck: {_instructions(machine)['reboot']}"
    )


def how_to_use_cpu(framework: str, machine: Machine) -> str:
    service = invocation.in_service(f"{invocation.SERVICES[framework]}-cpu")
    in_compose = f"`{service}`, without `resources.gpu: required` if the experiment has it."
    return invocation.choose(in_compose, "`--set resources.gpu=none`.", machine.is_container)


def _switch_to(framework: str, machine: Machine) -> str:
    return (
        f"Use {framework}. {invocation.how_to_use(framework, machine.is_container)} If the "
        f"experiment names a framework, write `framework: {framework}`."
    )


def _instructions(machine: Machine) -> dict[str, str]:
    no_cgroups = "sudo nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place"
    toolkit = (
        "Install it on the host, then run `sudo nvidia-ctk runtime configure --runtime=docker` and "
        "`sudo systemctl restart docker`."
    )
    if machine.is_rootless:
        toolkit = (
            "Install it on the host. For rootless Docker, then run `nvidia-ctk runtime configure "
            f"--runtime=docker --config=$HOME/.config/docker/daemon.json`, `{no_cgroups}` and "
            "`systemctl --user restart docker`."
        )
    libraries = invocation.choose(
        "The image holds them, so check that user/requirements.txt replaces no nvidia-* package.",
        f"Run `{invocation.pip_install('tensorflow[and-cuda]')} 'nvidia-cudnn-cu12<9.11'`.",
        machine.is_container,
    )
    steps = {
        "no_cgroups": no_cgroups,
        "use_torch": _switch_to("torch", machine),
        "libraries": f"{libraries} TF_CPP_MAX_VLOG_LEVEL=3 names the missing one.",
    }
    if machine.is_wsl:
        restart = "Run `wsl --shutdown` in Windows, and start Docker again if you use it."
        return steps | {
            "driver": "Until `nvidia-smi` lists the GPU, install the NVIDIA driver in Windows, "
            "not in WSL2, and run `wsl --shutdown`.",
            "update": "Update the NVIDIA driver in Windows, and run `wsl --shutdown`.",
            "reboot": restart,
            "reload": restart,
            "toolkit": "Docker Desktop needs none: turn on its WSL2 engine and this distribution's "
            f"integration. For an engine inside WSL2: {toolkit}",
        }
    host = " on the host" if machine.is_container else ""
    return steps | {
        "driver": f"Until `nvidia-smi` lists the GPU{host}, install the NVIDIA driver and reboot.",
        "update": f"Update the NVIDIA driver{host}, and reboot.",
        "reboot": "Reboot the host." if machine.is_container else "Reboot.",
        "reload": f"Stop what uses the GPU, and run `sudo rmmod nvidia_uvm && sudo modprobe "
        f"nvidia_uvm`{host}, or reboot.",
        "toolkit": toolkit,
    }
