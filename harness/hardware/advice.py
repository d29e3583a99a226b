"""The fix for each way in which a GPU is known to fail."""

from harness.hardware.inventory import Machine

_KNOWN = {
    "version mismatch": "The driver was upgraded while it was loaded. Reboot.",
    "Unknown Error": "The container has lost its devices, as after `systemctl daemon-reload`. "
    "Start a new one.",
    "Insufficient Permissions": "The device files cannot be opened. With SELinux, add "
    "`security_opt: [label=disable]` to the service.",
    "garbles": "Driver 555 does this under WSL2. Update the NVIDIA driver in Windows.",
    "named symbol not found": "Update the NVIDIA Container Toolkit to 1.14.4, or Docker Desktop "
    "to 4.31, or newer.",
    "forward compatibility was attempted": "The host's driver is older than the image's CUDA. "
    "Update the driver.",
    "driver on your system is too old": "Update the NVIDIA driver: CUDA 13 needs 580 or newer.",
    "no kernel image is available": "This build of the framework has no kernels for the card. "
    "Try the other framework, or install a build that has.",
    "CUDA_ERROR_INVALID_PTX": "TensorFlow cannot compile for this card. Use `framework: torch`.",
    "Cannot dlopen some GPU libraries": "TensorFlow lacks its CUDA libraries. Install "
    "`tensorflow[and-cuda]`, or use `docker compose up train`.",
    "not compiled with CUDA": "This PyTorch is a CPU build. Install one with CUDA.",
    "out of memory": "The card is full. Stop what is using it, or choose another with "
    "CUDA_VISIBLE_DEVICES.",
}


def fix_for(text: str, machine: Machine) -> str:
    """What to do about an error text, or about a driver that does not answer at all."""
    return next((fix for sign, fix in _KNOWN.items() if sign in text), _passthrough(machine))


def _passthrough(machine: Machine) -> str:
    if machine.is_wsl:
        driver = "install the NVIDIA driver in Windows, not in WSL2, and run `wsl --shutdown`"
    else:
        driver = "install the NVIDIA driver"
    if not machine.is_container:
        return f"Until `nvidia-smi` lists the card, {driver}."
    return (
        "Give the container the GPU, with `docker compose up train` or `docker run --gpus all`. "
        f"If `nvidia-smi` fails on the host, {driver}. Unless you use Docker Desktop, install the "
        "NVIDIA Container Toolkit and restart Docker."
    )
