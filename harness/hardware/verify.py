"""Decides whether there is a GPU to train on. One that is present but broken is an error."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import HardwareError
from harness.hardware import nvml
from harness.hardware.advice import fix_for, known_fix
from harness.hardware.inventory import Gpu, Inventory, Machine

KERNEL_SECONDS = 180
SMALLEST_SHARED_MEMORY = 512 << 20
CARD_ORDER = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
"""CUDA would number the cards by speed, and NVML and nvidia-smi by slot."""


class BrokenLink(HardwareError):
    """Something between the driver and the framework does not work."""

    def __init__(self, link: str, cause: str, fix: str, is_container: bool) -> None:
        super().__init__(link, cause, fix, is_container)
        self.link, self.cause, self.fix, self._is_container = link, cause, fix, is_container

    def __str__(self) -> str:
        way = "docker compose up train-cpu" if self._is_container else "--set resources.gpu=none"
        return f"{self.cause}\n  Fix: {self.fix}\n  To train on the CPU instead: {way}"


@dataclass(frozen=True)
class KernelRun:
    """What the kernel's child process got through."""

    output: str = ""
    cuda: int | None = None
    """The newest CUDA that the driver takes, as 12040, once its library has started."""
    architectures: list[str] = field(default_factory=list)
    """What the framework was compiled for, as `sm_80` and `compute_90`."""
    devices: list[str] = field(default_factory=list)
    passed: bool = False


def take_inventory(gpu_mode: str, machine: Machine | None = None) -> Inventory:
    """The machine's resources, by the driver's word. `prove` puts that to the test."""
    machine = machine or Machine()
    gpus, why_not = ([], "resources.gpu is none") if gpu_mode == "none" else _find(machine)
    if not gpus and gpu_mode == "required":
        hidden = why_not.startswith("CUDA_VISIBLE_DEVICES")
        fix = "Unset CUDA_VISIBLE_DEVICES." if hidden else fix_for(why_not, machine)
        raise BrokenLink("driver", f"A GPU is required, but {why_not}.", fix, machine.is_container)
    return Inventory(
        cores=machine.cores(),
        memory=machine.memory(),
        shared_memory=machine.shared_memory(),
        gpus=tuple(gpus),
        why_no_gpu=why_not,
        is_wsl=machine.is_wsl,
        is_container=machine.is_container,
    )


def inspect(gpu_mode: str, framework: str, machine: Machine | None = None) -> Inventory:
    """The machine's resources. Any GPU in the result has just run a real kernel."""
    inventory = take_inventory(gpu_mode, machine)
    if inventory.gpus:
        prove(inventory.gpus, framework, machine)
    return inventory


def prove(gpus: Sequence[Gpu], framework: str, machine: Machine | None = None) -> KernelRun:
    machine, run = machine or Machine(), run_kernel(framework, "gpu")
    if run.passed and len(run.devices) >= len(gpus):
        return run
    last_lines = "".join(f"\n  | {line[:300]}" for line in run.output.strip().splitlines()[-4:])
    names = ", ".join(gpu.name for gpu in gpus)
    cause = f"The driver lists {names}, but {framework} could not run a kernel there.{last_lines}"
    fix = known_fix(run.output, machine)
    if not fix and kernel_warnings(gpus, framework, run):
        fix = known_fix("no kernel image is available", machine)
    link = "kernel" if run.cuda and len(run.devices) >= len(gpus) else "libraries"
    raise BrokenLink(link, cause, fix or fix_for("", machine), machine.is_container)


def run_kernel(framework: str, kind: str) -> KernelRun:
    """In a child process, as a bad driver can crash or hang."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("kernel.py")), framework, kind]
    try:
        child = subprocess.run(
            command, capture_output=True, timeout=KERNEL_SECONDS, env=os.environ | CARD_ORDER
        )
        printed, output = child.stdout, child.stderr.decode(errors="replace")
    except subprocess.TimeoutExpired as error:
        printed, output = error.stdout or b"", f"It did not finish in {KERNEL_SECONDS} seconds."
    lines = (json.loads(line) for line in printed.splitlines() if line.startswith(b'{"'))
    return KernelRun(output, **{key: value for line in lines for key, value in line.items()})


def kernel_warnings(gpus: Sequence[Gpu], framework: str, run: KernelRun) -> list[str]:
    """A kernel built for one architecture runs on its later minor versions, and on no other."""
    built = [int(match[1]) for a in run.architectures if (match := re.match(r"\w+_(\d+)", a))]
    return [
        f"This build of {framework} has no kernels for {gpu.name} (sm_{has}), only for "
        f"{', '.join(run.architectures)}. If it runs, the driver compiles them at each start."
        for gpu in dict.fromkeys(gpus)
        if (has := gpu.capability) and built
        if not any(has // 10 == each // 10 and each <= has for each in built)
    ]


def machine_warnings(results: Path, machine: Machine | None = None) -> list[str]:
    """What would not stop a run, but would cost it."""
    machine, found = machine or Machine(), []
    if (shared := machine.shared_memory()) < SMALLEST_SHARED_MEMORY:
        found.append(
            f"Shared memory has only {shared >> 20} MiB free, and Ray's object store lives there. "
            "In Docker, set shm_size, or pass --shm-size 8g."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() == "":
        found.append("CUDA_VISIBLE_DEVICES is set and empty, which hides every GPU. Unset it.")
    existing = next(each for each in (results, *results.absolute().parents) if os.path.exists(each))
    if not os.access(existing, os.W_OK | os.X_OK) or not existing.is_dir():
        found.append(f"Results cannot be written to {results}. Choose another place with --out.")
    if machine.is_on_windows_drive(results):
        found.append(
            f"{results} is on a Windows drive, which is slow from WSL2. Keep the checkout and the "
            "results in the Linux file system."
        )
    return found


def _find(machine: Machine) -> tuple[list[Gpu], str]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None and chosen.strip() in ("", "-1"):
        return [], f"CUDA_VISIBLE_DEVICES={chosen} hides every GPU"
    try:
        cards = nvml.visible_cards()
    except nvml.DriverError as error:
        if error.is_absent and not machine.shows_nvidia_card():
            return [], f"this machine shows no NVIDIA GPU ({error})"
        cause = f"There is an NVIDIA GPU, but its driver does not work. {error}."
        fix = fix_for(str(error), machine)
        raise BrokenLink("driver", cause, fix, machine.is_container) from None
    if not cards and chosen is not None:
        cause = f"CUDA_VISIBLE_DEVICES={chosen} names no GPU of this machine."
        fix = "Unset it, or give a number from `nvidia-smi -L`."
        raise BrokenLink("driver", cause, fix, machine.is_container)
    return cards, "" if cards else "the NVIDIA driver lists no GPU"
