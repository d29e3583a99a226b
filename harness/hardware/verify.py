"""Decides which GPUs there are to train on. Having only broken ones is an error."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from harness import invocation
from harness.errors import HardwareError
from harness.hardware import advice, nvml
from harness.hardware.gpu_smoke_runner import KernelRun, run_kernel
from harness.hardware.inventory import Gpu, Inventory, Machine
from harness.hardware.selection import select

MIN_SHARED_MEMORY = 512 << 20
GPUS_AT_ONCE = 4
"""How many GPUs are tested in parallel. Each test imports the framework."""
_LINES_SHOWN = 12


class GpuCheckError(HardwareError):
    """Something between the driver and the framework does not work."""

    def __init__(self, link: str, cause: str, fix: str, cpu_advice: str = "") -> None:
        super().__init__(link, cause, fix, cpu_advice)
        self.link, self.cause, self.fix, self.cpu_advice = link, cause, fix, cpu_advice

    def __str__(self) -> str:
        instead = f"\n  To train on the CPU instead: {self.cpu_advice}" if self.cpu_advice else ""
        return f"{self.cause}\n  Fix: {self.fix}{instead}"


def take_inventory(
    gpu_mode: str, machine: Machine | None = None, framework: str = "tensorflow"
) -> Inventory:
    """The machine's resources, with the GPUs that the driver lists. They are not yet tested."""
    machine = machine or Machine()
    inventory = Inventory(
        cores=machine.cores(),
        memory=machine.memory(),
        shared_memory=machine.shared_memory(),
        is_wsl=machine.is_wsl,
        is_container=machine.is_container,
    )
    if gpu_mode == "none":
        return replace(inventory, why_no_gpu="resources.gpu is none")

    def broken(cause: str, fix: str) -> GpuCheckError:
        return GpuCheckError("driver", cause, fix, advice.how_to_use_cpu(framework, machine))

    def without_gpu(why: str, fix: str) -> Inventory:
        if gpu_mode == "required":
            raise broken(f"A GPU is required, but {why}.", fix)
        return replace(inventory, why_no_gpu=why)

    chosen, missing = os.environ.get("CUDA_VISIBLE_DEVICES"), advice.fix_for_missing_driver(machine)
    if chosen is not None and chosen.strip() in ("", "-1"):
        why = f"CUDA_VISIBLE_DEVICES={chosen} hides every GPU"
        return without_gpu(why, "Unset CUDA_VISIBLE_DEVICES.")
    try:
        gpus, unreadable = nvml.visible_gpus()
    except nvml.DriverError as error:
        if error.is_absent and not machine.shows_nvidia_gpu():
            return without_gpu(f"this machine shows no NVIDIA GPU ({error})", missing)
        fix = missing if error.is_absent else advice.known_fix(str(error), machine)
        cause = f"There is an NVIDIA GPU, but its driver does not work. {error}."
        raise broken(cause, fix or advice.UNKNOWN) from None
    if gpus:
        return replace(inventory, gpus=tuple(gpus), gpu_warnings=tuple(unreadable))
    if chosen is not None:
        cause = f"CUDA_VISIBLE_DEVICES={chosen} names no GPU of this machine."
        raise broken(cause, "Unset it, or give a number from `nvidia-smi -L`.")
    return without_gpu("the NVIDIA driver lists no GPU", missing)


def inspect(
    gpu_mode: str,
    framework: str,
    machine: Machine | None = None,
    say: Callable[[str], None] | None = None,
) -> Inventory:
    """The machine's resources. Any GPU in the result has just run a real kernel."""
    return verify_gpus(take_inventory(gpu_mode, machine, framework), framework, machine, say)


def verify_gpus(
    inventory: Inventory,
    framework: str,
    machine: Machine | None = None,
    say: Callable[[str], None] | None = None,
) -> Inventory:
    """Test each GPU. Keep those worth training on, strongest first, and warn of the others."""
    if not inventory.gpus:
        return inventory
    machine = machine or Machine()
    runs = run_on_each(inventory.gpus, framework, say)
    failures = [failure(gpu, framework, run, machine) for gpu, run in runs]
    working = [gpu for (gpu, _), failed in zip(runs, failures, strict=True) if not failed]
    if not working:
        raise _joined([each for each in failures if each])
    gpus, warnings = select(working)
    for (gpu, run), failed in zip(runs, failures, strict=True):
        if failed:
            warnings.append(f"{gpu.label} is left out. {failed.cause}\n  Fix: {failed.fix}")
        elif gpu in gpus:
            warnings += kernel_warnings([gpu], framework, run)
    unique = dict.fromkeys([*inventory.gpu_warnings, *warnings])
    return replace(inventory, gpus=tuple(gpus), gpu_warnings=tuple(unique))


def run_on_each(
    gpus: Sequence[Gpu], framework: str, say: Callable[[str], None] | None = None
) -> list[tuple[Gpu, KernelRun]]:
    """Test each GPU in a process that sees only that GPU, as a trial's process will."""
    if len(gpus) == 1:  # In this thread, so that a signal ends the test at once.
        return [(gpus[0], run_kernel(framework, "gpu", gpus[0], say))]
    with ThreadPool(GPUS_AT_ONCE) as pool:
        return pool.map(lambda gpu: (gpu, run_kernel(framework, "gpu", gpu, say)), gpus)


def failure(gpu: Gpu, framework: str, run: KernelRun, machine: Machine) -> GpuCheckError | None:
    if run.passed and run.devices:
        return None
    if gpu.capability and run.lacks_machine_code(gpu) and not run.needs_compiling(gpu):
        fix = advice.fix_for_missing_kernels(framework, gpu.capability, machine)
    elif known := advice.known_fix(run.output, machine):
        fix = known
    elif run.timed_out and run.needs_compiling(gpu):
        fix = "The driver was still compiling kernels. It keeps those that are done, so run again."
    else:
        fix = advice.fix_for_timeout(machine) if run.timed_out else advice.UNKNOWN
    cause = f"The driver lists {gpu.name}, but {framework} could not run a kernel there."
    link = "kernel" if run.cuda and run.devices else "libraries"
    return GpuCheckError(
        link, cause + quoted(run.output), fix, advice.how_to_use_cpu(framework, machine)
    )


def quoted(output: str) -> str:
    """The end of a program's output, after the first earlier line that names a known error."""
    lines = [line for line in output.splitlines() if line.strip()]
    earlier = [line for line in lines[:-_LINES_SHOWN] if advice.is_known(line)]
    return "".join(f"\n  | {line[:600]}" for line in earlier[:1] + lines[-_LINES_SHOWN:])


def kernel_warnings(gpus: Sequence[Gpu], framework: str, run: KernelRun) -> list[str]:
    return [
        f"This build of {framework} has no kernels for {gpu.name} (sm_{gpu.capability}), only for "
        f"{', '.join(run.architectures)}. "
        + (
            "The driver compiles each at its first use and keeps it, so a first run starts slowly."
            if run.needs_compiling(gpu)
            else "Training may fail where the test did not."
        )
        for gpu in gpus
        if run.lacks_machine_code(gpu)
    ]


def machine_warnings(results: Path, machine: Machine | None = None) -> list[str]:
    """Warnings about the machine's set-up, and about the folder that results go to."""
    machine, found = machine or Machine(), []
    if (shared := machine.shared_memory()) < MIN_SHARED_MEMORY:
        fix = invocation.choose(
            "Set SHM_SIZE=8gb in .env.", "In Docker, set shm_size, or pass --shm-size 8g."
        )
        found.append(
            f"Shared memory has only {shared >> 20} MiB free, and Ray's object store lives there. "
            + fix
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


def _joined(failures: Sequence[GpuCheckError]) -> GpuCheckError:
    """One error for GPUs that have all failed, with each different fix after its cause."""
    *others, last = {(each.cause.partition("\n")[0], each.fix): each for each in failures}.values()
    before = "".join(f"{each.cause}\n  Fix: {each.fix}\n" for each in others)
    return GpuCheckError(last.link, before + last.cause, last.fix, last.cpu_advice)
