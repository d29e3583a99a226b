"""Times `harness ls` on 1,000 copies of a run, with Python's start.

Usage: python scripts/benchmarks/listing.py RUN
"""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS, REPEATS = 1000, 5


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder: str, options: list[str]) -> None:
    wall, cpu = [], []
    for _ in range(REPEATS):
        started, used = time.perf_counter(), cpu_seconds()
        command = [sys.executable, "-m", "harness", "ls", folder, *options]
        subprocess.run(command, check=True, capture_output=True)
        wall.append(time.perf_counter() - started)
        cpu.append(cpu_seconds() - used)
    medians = f"{statistics.median(wall):.2f} s, and {statistics.median(cpu):.2f} s of CPU time"
    print(f"{' '.join(['ls', *options])}: {medians}")


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(RUNS):
            # `ls` opens none of these.
            ignored = shutil.ignore_patterns("tune", "logs", "report.*")
            shutil.copytree(run, Path(folder, f"run-{number}"), ignore=ignored)
        for options in ([], ["--json"], ["--status", "finished"]):
            measure(folder, options)


if __name__ == "__main__":
    main(*sys.argv[1:])
