"""The cause and the fix for each way in which a GPU is known to fail."""

from harness.hardware.inventory import Machine

_NO_TOOLKIT = "Docker started without the NVIDIA Container Toolkit. {toolkit}"
_OTHER_KERNELS = "Try the other framework, or install a build that has."
_KNOWN = {
    "could not select device driver": _NO_TOOLKIT,
    "no known GPU vendor found": _NO_TOOLKIT,
    "unresolvable CDI devices": "No CDI file describes the card. Run "
    "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`.",
    "no adapters were found": "WSL2 sees no NVIDIA card. Check that `nvidia-smi` works in "
    "Windows, update the driver there, and run `wsl --shutdown`.",
    "load library failed: libnvidia-ml.so.1": "The Docker engine cannot see a driver. {driver}",
    "unsatisfied condition: cuda>=": "The image's CUDA is newer than the driver allows. {update}",
    "version mismatch": "The driver was upgraded while it was loaded. Reboot.",
    "Unknown Error": "The container has lost its devices, as after `systemctl daemon-reload`. "
    "Start a new one. To prevent it, have Docker use CDI or the cgroupfs driver.",
    "Insufficient Permissions": "The device files cannot be opened. With SELinux, add "
    "`security_opt: [label=disable]` to the service.",
    "blocked by the operating system": "Windows withholds the card from WSL2, which has been "
    "reported of data-centre cards. Update the driver, and run `wsl --update` in Windows.",
    "garbles": "Driver 555 does this under WSL2. Update the NVIDIA driver in Windows.",
    "named symbol not found": "Update the NVIDIA Container Toolkit to 1.14.4, or Docker Desktop "
    "to 4.31, or newer.",
    "forward compatibility was attempted": "The host's driver is older than the image's CUDA. "
    "{update}",
    "driver on your system is too old": "CUDA 13 needs driver 580 or newer. {update}",
    "driver version is insufficient": "The driver is older than the framework's CUDA. {update}",
    "no kernel image is available": "This build of the framework has no kernels for the card. "
    + _OTHER_KERNELS,
    "CUDA_ERROR_INVALID_PTX": "TensorFlow cannot compile for this card. Use `framework: torch`.",
    "does not support target 'sm_": "TensorFlow cannot compile for this card. Use "
    "`framework: torch`.",
    "Cannot dlopen some GPU libraries": "TensorFlow lacks its CUDA libraries. Install "
    "`tensorflow[and-cuda]`, or use `docker compose up train`. TF_CPP_MAX_VLOG_LEVEL=3 names them.",
    "not compiled with CUDA": "This PyTorch is a CPU build. Install one with CUDA.",
    "out of memory": "The card is full. Stop what is using it, or choose another with "
    "CUDA_VISIBLE_DEVICES.",
    "entrypoint.sh: no such file or directory": "The entrypoint has Windows line endings. Clone "
    "the project again from within Linux, and run `docker compose build`.",
}


def known_fix(text: str, machine: Machine) -> str | None:
    fix = next((fix for sign, fix in _KNOWN.items() if sign.lower() in text.lower()), None)
    return fix and fix.format(**_steps(machine))


def fix_for(text: str, machine: Machine) -> str:
    """What to do about an error text, or about a driver that does not answer at all."""
    steps = _steps(machine)
    if fix := known_fix(text, machine):
        return fix
    if machine.is_container:
        return (
            "Give the container the GPU, with `docker compose up train` or `docker run --gpus "
            "all`. If that fails, run `harness doctor` on the host. {driver}".format(**steps)
        )
    if machine.is_wsl and not machine.has_dxg:
        return (
            "There is no /dev/dxg, through which WSL2 reaches the card. In Windows, run `wsl "
            "--update`, and check that `wsl -l -v` shows version 2. {driver}".format(**steps)
        )
    return steps["driver"]


def _steps(machine: Machine) -> dict[str, str]:
    toolkit = (
        "Install it, then run `sudo nvidia-ctk runtime configure --runtime=docker` and "
        "`sudo systemctl restart docker`."
    )
    if machine.is_wsl:
        return {
            "driver": "Until `nvidia-smi` lists the card, install the NVIDIA driver in Windows, "
            "not in WSL2, and run `wsl --shutdown`.",
            "update": "Update the NVIDIA driver in Windows, and run `wsl --shutdown`.",
            "toolkit": "Docker Desktop needs none: turn on its WSL2 engine and this distribution's "
            f"integration. For an engine inside WSL2: {toolkit}",
        }
    return {
        "driver": "Until `nvidia-smi` lists the card, install the NVIDIA driver and reboot.",
        "update": "Update the NVIDIA driver, and reboot.",
        "toolkit": toolkit,
    }
