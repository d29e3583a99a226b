"""Times the report and the live page of a run whose first trial is stretched to 100,000 iterations.

Usage: python scripts/benchmarks/long_report.py RUN
"""

import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

ITERATIONS, REPEATS = 100_000, 3
HARNESS = [sys.executable, "-m", "harness"]


def stretch(file: Path) -> None:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    with file.open("w") as out:
        for number in range(1, ITERATIONS + 1):
            row = rows[(number - 1) * len(rows) // ITERATIONS]
            row |= {"iterations": number, "env_steps": 2048 * number}
            row["seconds"]["total"] = number / 2
            print(json.dumps(row | {"score": row["score"] + random.gauss(0, 0.1)}), file=out)


def time_to_draw(browser: Browser, url: str) -> float:
    with closing(browser.new_page()) as page:
        started = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        return time.perf_counter() - started


def time_to_write(run: Path) -> float:
    started = time.perf_counter()
    subprocess.run([*HARNESS, "report", run], check=True, capture_output=True)
    return time.perf_counter() - started


def time_to_watch(browser: Browser, folder: str) -> float:
    """From the moment that a new server prints its address, when it has yet to read the run."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    command = [*HARNESS, "watch", folder, "--port", port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            return time_to_draw(browser, server.stdout.readline().split()[-1])
        finally:
            server.terminate()


def show(name: str, measure: Callable[[], float]) -> None:
    print(f"{name}: {statistics.median(measure() for _ in range(REPEATS)):.1f} s")


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        run = shutil.copytree(source, Path(folder, "run"), ignore=shutil.ignore_patterns("logs"))
        stretch(file := run / "tune/trial_000/result.json")
        print(f"result.json: {file.stat().st_size / 1e6:.0f} MB")
        show("harness report", lambda: time_to_write(run))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        show("Drawing report.html", lambda: time_to_draw(browser, (run / "report.html").as_uri()))
        show("Drawing the live page", lambda: time_to_watch(browser, folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
