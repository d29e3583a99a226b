"""Decides whether there is a GPU to train on. One that is present but broken is an error."""

import json
import os
import subprocess
import sys
from pathlib import Path

from harness.errors import HardwareError
from harness.hardware import nvml
from harness.hardware.advice import fix_for
from harness.hardware.inventory import Gpu, Inventory, Machine

KERNEL_SECONDS = 180


def inspect(gpu_mode: str, framework: str, machine: Machine | None = None) -> Inventory:
    """The machine's resources. Any GPU in the result has just run a real kernel."""
    machine = machine or Machine()
    gpus, why_not = ([], "resources.gpu is none") if gpu_mode == "none" else _find(machine)
    if gpus:
        _prove(gpus, framework, machine)
    elif gpu_mode == "required":
        hidden = why_not.startswith("CUDA_VISIBLE_DEVICES")
        fix = "Unset CUDA_VISIBLE_DEVICES." if hidden else fix_for(why_not, machine)
        raise _error(f"A GPU is required, but {why_not}.", fix, machine)
    return Inventory(
        cores=machine.cores(),
        memory=machine.memory(),
        shared_memory=machine.shared_memory(),
        gpus=tuple(gpus),
        why_no_gpu=why_not,
        is_wsl=machine.is_wsl,
        is_container=machine.is_container,
    )


def run_kernel(framework: str, kind: str) -> tuple[list[str], str]:
    """The devices that passed, and the output. In a child, as a bad driver can crash or hang."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("kernel.py")), framework, kind]
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=KERNEL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [], f"It did not finish in {KERNEL_SECONDS} seconds."
    passed = json.loads(child.stdout.splitlines()[-1]) if child.returncode == 0 else []
    return passed, child.stderr


def _find(machine: Machine) -> tuple[list[Gpu], str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return [], f"CUDA_VISIBLE_DEVICES={chosen} hides every GPU"
    try:
        cards = nvml.visible_cards()
    except nvml.DriverError as error:
        if error.is_absent and not machine.shows_nvidia_card():
            return [], f"this machine shows no NVIDIA GPU ({error})"
        headline = f"There is an NVIDIA GPU, but its driver does not work. {error}."
        raise _error(headline, fix_for(str(error), machine), machine) from None
    if not cards and chosen is not None:
        headline = f"CUDA_VISIBLE_DEVICES={chosen} names no GPU of this machine."
        raise _error(headline, "Unset it, or give a number from `nvidia-smi -L`.", machine)
    return cards, "" if cards else "the NVIDIA driver lists no GPU"


def _prove(gpus: list[Gpu], framework: str, machine: Machine) -> None:
    passed, output = run_kernel(framework, "gpu")
    if len(passed) < len(gpus):
        last_lines = "".join(f"\n  | {line[:300]}" for line in output.strip().splitlines()[-4:])
        names = ", ".join(gpu.name for gpu in gpus)
        headline = f"The driver lists {names}, but {framework} could not run a kernel there."
        raise _error(headline + last_lines, fix_for(output, machine), machine)


def _error(headline: str, fix: str, machine: Machine) -> HardwareError:
    way = "docker compose up train-cpu" if machine.is_container else "--set resources.gpu=none"
    return HardwareError(f"{headline}\n  Fix: {fix}\n  To train on the CPU instead: {way}")
