"""Runs gpu_smoke_test.py on one GPU, in a child process, as a bad driver can crash or hang."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.hardware.inventory import Gpu, visible_only

KERNEL_SECONDS = 180
COMPILING_SECONDS = 1800
"""The time limit while the driver compiles kernels, for a GPU that is newer than the framework."""
GPU_ORDER = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
"""CUDA would number the GPUs by speed, and NVML and nvidia-smi by slot."""
_PROGRAM = Path(__file__).with_name("gpu_smoke_test.py")


@dataclass(frozen=True)
class KernelRun:
    """What the GPU test reported before it ended."""

    output: str = ""
    cuda: int | None = None
    """The newest CUDA that the driver supports, such as 12040. None if CUDA did not start."""
    architectures: list[str] = field(default_factory=list)
    """What the framework was built for: `sm_80` is machine code, and `compute_90` PTX."""
    devices: list[str] = field(default_factory=list)
    passed: bool = False
    timed_out: bool = False

    def lacks_machine_code(self, gpu: Gpu) -> bool:
        """Machine code runs on later minor versions of its architecture, and on no other."""
        if not (self.architectures and (has := gpu.capability)):
            return False
        return not any(each // 10 == has // 10 and each <= has for each in self._built("sm"))

    def needs_compiling(self, gpu: Gpu) -> bool:
        """The driver can compile PTX for any later architecture."""
        has = gpu.capability or 0
        return self.lacks_machine_code(gpu) and any(each <= has for each in self._built("compute"))

    def _built(self, kind: str) -> list[int]:
        return [int(each) for each in re.findall(rf"{kind}_(\d+)", " ".join(self.architectures))]


def run_kernel(
    framework: str, kind: str, gpu: Gpu | None = None, say: Callable[[str], None] | None = None
) -> KernelRun:
    """Run the test on `kind`, "gpu" or "cpu". Without `gpu`, it uses every visible GPU."""
    # TensorFlow logs why it cannot use a GPU at a level that many people turn off.
    env = os.environ | GPU_ORDER | {"TF_CPP_MIN_LOG_LEVEL": "0"}
    env |= visible_only([gpu] if gpu else [])
    command = [sys.executable, "-P", str(_PROGRAM), framework, kind]
    started, limit = time.monotonic(), KERNEL_SECONDS
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)
    try:
        while True:
            try:
                run = _parse(*child.communicate(timeout=1))
                break
            except subprocess.TimeoutExpired as so_far:
                run = _parse(so_far.stdout or b"", so_far.stderr or b"")
            if gpu and limit != COMPILING_SECONDS and run.needs_compiling(gpu):
                limit = COMPILING_SECONDS
                if say:
                    say(
                        f"The driver is compiling {framework}'s kernels for {gpu.label}. The first "
                        f"time, that can take minutes; the limit is {limit // 60}."
                    )
            if time.monotonic() - started > limit:
                output = f"{run.output}\nIt did not finish in {limit} seconds."
                return replace(run, output=output, passed=False, timed_out=True)
    finally:
        child.kill()  # Do not wait: a process that is stuck in the driver may never end.
    if child.returncode < 0 and not run.passed:
        cause = signal.strsignal(-child.returncode)
        return replace(run, output=f"{run.output}\nIt ended by a signal: {cause}.")
    return run


def _parse(printed: bytes, errors: bytes) -> KernelRun:
    complete_lines = printed.split(b"\n")[:-1]
    reports = (json.loads(line) for line in complete_lines if line.startswith(b'{"'))
    fields = {key: value for report in reports for key, value in report.items()}
    return KernelRun(errors.decode(errors="replace"), **fields)
