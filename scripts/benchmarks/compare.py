"""Runs harness and a baseline in turn on each workload, and prints agent steps trained a second.

First run `scripts/setup tensorflow` and `scripts/setup torch benchmark`.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import config

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
FRAMEWORKS = ("tensorflow", "torch")
FEWEST_ITERATIONS, FEWEST_SECONDS, MAX_SECONDS = 3, 10, 900

Lines = list[dict[str, Any]]
SWARM = HERE / "swarm.yaml"
LSTM = ["model.use_lstm=true", "model.lstm_cell_size=64", "model.vf_share_layers=true"]
APPO = [
    "algorithm=APPO",
    "resources.env_runners=1",
    "training={lr: 3e-3, gamma: 0.5, train_batch_size: 800}",
]
AIRNET = [
    "env={source: airnet, args: {aircraft: 90, stations: 10, face: dicts}}",
    "training.train_batch_size=100",
    "resources.envs_per_runner=2",
]
CARTPOLE = ROOT / "configs/reference/cartpole_ppo.yaml"
WORKLOADS = {
    "swarm": (SWARM, [], "rllib", FRAMEWORKS),
    "shared": (SWARM, ["policies=shared"], "sb3", FRAMEWORKS),
    "appo": (SWARM, APPO, "rllib", FRAMEWORKS),
    "lstm": (SWARM, LSTM, "rllib", FRAMEWORKS),
    "appo-lstm": (SWARM, APPO + LSTM, "rllib", FRAMEWORKS),
    "airnet": (SWARM, AIRNET, "rllib", ("tensorflow",)),
    "cartpole": (
        CARTPOLE,
        ["resources={env_runners: 0, envs_per_runner: 16}"],
        "rllib",
        FRAMEWORKS,
    ),
    "swarm-320": (SWARM, ["env.args.agents=320"], None, FRAMEWORKS),
    "churn": (
        SWARM,
        [*AIRNET, "env.args.max_steps=5", "training.train_batch_size=10"],
        None,
        FRAMEWORKS,
    ),
}


@dataclass(frozen=True)
class Measured:
    lines: Lines
    """One for each iteration that trained, with seconds since the start and MiB in use."""
    peak: float

    @property
    def rate(self) -> float:
        """The median over iterations. The first, which warms up, only starts the clock."""
        steps = pairwise(self.lines)
        return statistics.median(
            (b["trained"] - a["trained"]) / (b["time"] - a["time"]) for a, b in steps
        )

    @property
    def seconds(self) -> float:
        return self.lines[-1]["time"] - self.lines[0]["time"]


def is_timed(lines: Lines) -> bool:
    return len(lines) > FEWEST_ITERATIONS and lines[-1]["time"] - lines[0]["time"] > FEWEST_SECONDS


FINISH_LINES: dict[str, Callable[[Lines], bool]] = {
    "cartpole": lambda lines: bool(lines) and (lines[-1]["return"] or 0) >= 900,
    "churn": lambda lines: len(lines) >= 500,
}


def descendants(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                yield from descendants(int(child))


def memory(pid: int) -> float:
    """MiB over a process and its descendants, with shared pages counted once."""
    total = 0
    for each in descendants(pid):
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{each}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


def measure(contender: str, settings: dict[str, Any], is_done: Callable[[Lines], bool]) -> Measured:
    python = ROOT / f".venv-{'torch' if contender == 'sb3' else settings['framework']}/bin/python"
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as output:
        home = Path(name)
        (home / "workload.json").write_text(json.dumps(settings))
        (home / "log").touch()
        # With this file in its home, stock Ray does not query the cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": name,
            "RAY_TMPDIR": name,
            "BENCHMARK_LOG": str(home / "log"),
            "PYTHONPATH": str(HERE),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        if settings["resources"]["gpu"] == "none":
            env["CUDA_VISIBLE_DEVICES"] = ""
        command = [python, HERE / "contenders.py", contender, home / "workload.json"]
        started, peak, lines = time.time(), 0.0, Lines()
        child = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        try:
            with (home / "log").open() as log:
                while not is_done(lines):
                    if child.poll() is not None or time.time() - started > MAX_SECONDS:
                        output.seek(0)
                        sys.exit(f"{contender} did not finish:\n{output.read()[-3000:]}")
                    time.sleep(1)
                    peak = max(peak, used := memory(child.pid))
                    for line in map(json.loads, log.readlines()):
                        is_new = line["trained"] > (lines[-1]["trained"] if lines else 0)
                        if is_new and not is_done(lines):
                            lines.append(line | {"time": line["time"] - started, "memory": used})
        finally:
            for pid in list(descendants(child.pid)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            child.wait()
    return Measured(lines, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORKLOAD|PATH=VALUE")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each; round n has seed n")
    parser.add_argument("--gpu", action="store_true", help="every contender learns on the GPU")
    arguments = parser.parse_intermixed_args()
    names, extra = ([w for w in arguments.words if ("=" in w) == each] for each in (False, True))
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"No workload {unknown.pop()}. There are: {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    extra.append(f"resources.gpu={'required' if arguments.gpu else 'none'}")
    print("| Workload | Framework | harness | Baseline | Ratio | Peak MiB | First iteration, s |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in names or WORKLOADS:
        path, overrides, baseline, frameworks = WORKLOADS[name]
        for framework in frameworks:
            study = config.load(
                path, [f"framework={framework}", *overrides, "stop={time: 1h}", *extra]
            )
            if study.experiment.framework != framework:
                continue
            settings = study.experiment.model_dump(mode="json", by_alias=True, exclude_unset=True)
            settings.setdefault("algorithm", "PPO")
            is_done = FINISH_LINES.get(name, is_timed)
            runs: dict[str, list[Measured]] = {each: [] for each in ("harness", baseline) if each}
            for seed in range(arguments.rounds):
                for contender, own in runs.items():
                    own.append(measure(contender, {"seeds": [seed]} | settings, is_done))
            row = [name, framework, *cells(name, list(runs.values()))]
            print(f"| {' | '.join(row)} |", flush=True)


def cells(name: str, contenders: list[list[Measured]]) -> list[str]:
    """Medians over the rounds. With several, each round's ratio follows the median one."""

    def medians(figure: Callable[[Measured], float]) -> list[str]:
        return [f"{statistics.median(map(figure, runs)):,.0f}" for runs in contenders]

    pairs = zip(contenders[0], contenders[-1], strict=True)
    if name == "cartpole":
        times = zip(medians(lambda r: r.seconds), medians(lambda r: len(r.lines)), strict=True)
        figures = [f"{seconds} s, {count} iterations" for seconds, count in times]
        ratios = [theirs.seconds / ours.seconds for ours, theirs in pairs]
    else:
        figures = medians(lambda run: run.rate)
        ratios = [ours.rate / theirs.rate for ours, theirs in pairs]
    ratio = f"{statistics.median(ratios):.1f}"
    if len(ratios) > 1:
        ratio += f" ({', '.join(f'{each:.1f}' for each in ratios)})"
    peaks = medians(lambda run: run.peak)
    if name == "churn":
        peaks = [f"{contenders[0][0].lines[n - 1]['memory']:,.0f} at {n}" for n in (100, 300, 500)]
    compared = [figures[1], ratio] if len(contenders) > 1 else ["", ""]
    starts = medians(lambda run: run.lines[0]["time"])
    return [figures[0], *compared, ", ".join(peaks), ", ".join(starts)]


if __name__ == "__main__":
    main()
