"""Runs everything that needs a real GPU, writes a report, and exits 1 if a step fails."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from harness.config.settings import installed_framework
from scripts.gpu_check.report import Report
from scripts.gpu_check.steps import STEPS, Check, StepFailed


def main() -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="use the CPU, which checks this script and no GPU"
    )
    parser.add_argument("--report", type=Path, help="default: runs/gpu-report-FRAMEWORK.json")
    parser.add_argument("--minutes", type=float, help="the time limit; default: 15 on a GPU")
    parser.add_argument("--only", nargs="+", choices=STEPS, metavar="STEP", help=", ".join(STEPS))
    options = parser.parse_args()
    framework = os.environ.get("FRAMEWORK") or installed_framework()
    path = options.report or Path("runs", f"gpu-report-{framework}.json")
    minutes = options.minutes or (24 * 60 if options.rehearse else 15)

    with tempfile.TemporaryDirectory() as folder:
        report = Report(path, framework, options.rehearse, list(STEPS), Path(folder))
        try:
            report.write()
        except OSError as error:
            parser.error(f"cannot write {path}: {error.strerror}. Name another with --report.")
        check = Check(Path(folder), framework, options.rehearse, 60 * minutes)
        for name in (name for name in STEPS if name in (options.only or STEPS)):
            print(f"{name} ...", flush=True)
            started, status, figures = time.monotonic(), "ok", {}
            try:
                detail, figures = STEPS[name](check)
            except StepFailed as error:
                status, detail, figures = "failed", str(error), error.figures
            except Exception as error:  # The later steps and the report are still worth having.
                status, detail = "failed", f"{type(error).__name__}: {error}"
            seconds = time.monotonic() - started
            print(f"  {status} in {seconds:.0f} s: {detail}", flush=True)
            report.add(name, status, seconds, detail, figures)
    rehearsal = " A rehearsal: no GPU was used." if options.rehearse else ""
    print(f"{report.failures} steps failed.{rehearsal} The report is {path}")
    return min(1, report.failures)


if __name__ == "__main__":
    sys.exit(main())
