"""Runs harness and its baselines in turn on each workload, and prints agent steps trained a second.

First run `scripts/setup tensorflow`, `scripts/setup torch benchmark` and `scripts/setup peers`.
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
from harness.config import presets

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
FRAMEWORKS = ("tensorflow", "torch")
FEWEST_ITERATIONS, FEWEST_SECONDS, MAX_SECONDS = 3, 10, 900
MEMORY_EVERY = 5
"""In seconds. Reading a process's memory stalls it, so most iterations must pass without that."""

Lines = list[dict[str, Any]]
SWARM = HERE / "swarm.yaml"
LSTM = ["model.rnn=lstm", "model.lstm_cell_size=64", "model.vf_share_layers=true"]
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
SHARED = ["policies=shared", "training.minibatch_size=6400"]
PEERS = ("rl-games", "sample-factory")
"""They run in .venv-peers."""
ONE_POLICY = "one shared policy"
"""As a baseline: harness itself, on the workload `shared`."""
WORKLOADS = {
    "shared": (SWARM, SHARED, (*PEERS, "sb3"), FRAMEWORKS),
    # Sample Factory's minibatches are whole trajectories, and these have 100 rows.
    "shared-128": (SWARM, [*SHARED, "training.minibatch_size=128"], ("rl-games",), FRAMEWORKS),
    "shared-lstm": (SWARM, SHARED + LSTM, PEERS, FRAMEWORKS),
    # Each of the 32 policies takes as many gradient steps as the shared one.
    "per-agent": (
        SWARM,
        ["policies=per_agent", "training.minibatch_size=200"],
        (ONE_POLICY,),
        FRAMEWORKS,
    ),
    "swarm": (SWARM, [], ("rllib",), FRAMEWORKS),
    "appo": (SWARM, APPO, ("rllib",), FRAMEWORKS),
    "lstm": (SWARM, LSTM, ("rllib",), FRAMEWORKS),
    "appo-lstm": (SWARM, APPO + LSTM, ("rllib",), FRAMEWORKS),
    "airnet": (SWARM, AIRNET, ("rllib",), ("tensorflow",)),
    "cartpole": (
        CARTPOLE,
        ["resources={env_runners: 0, envs_per_runner: 16}"],
        ("rllib",),
        FRAMEWORKS,
    ),
    "swarm-320": (SWARM, ["env.args.agents=320"], (), FRAMEWORKS),
    "churn": (
        SWARM,
        [*AIRNET, "env.args.max_steps=5", "training.train_batch_size=10"],
        (),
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
    venv = (
        "peers" if contender in PEERS else "torch" if contender == "sb3" else settings["framework"]
    )
    python, script = (
        ROOT / f".venv-{venv}/bin/python",
        "peers.py" if contender in PEERS else "contenders.py",
    )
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
        command = [python, HERE / script, contender, home / "workload.json"]
        started, peak, lines = time.time(), 0.0, Lines()
        used, last_read = 0.0, started
        child = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        try:
            with (home / "log").open() as log:
                while not is_done(lines):
                    if child.poll() is not None or time.time() - started > MAX_SECONDS:
                        output.seek(0)
                        sys.exit(f"{contender} did not finish:\n{output.read()[-3000:]}")
                    time.sleep(1)
                    if time.time() - last_read > MEMORY_EVERY:
                        used, last_read = memory(child.pid), time.time()
                        peak = max(peak, used)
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
    print("| Workload | Framework | Baseline | harness | Theirs | Ratio | Peak MiB | Start, s |")
    print("|---" * 8 + "|", flush=True)
    for name in names or WORKLOADS:
        for row in compare(name, extra, arguments.rounds):
            print(f"| {' | '.join(row)} |", flush=True)


def compare(name: str, extra: list[str], rounds: int) -> Iterator[list[str]]:
    """A baseline that knows only one framework is run once a round, beside both of ours."""
    path, overrides, baselines, frameworks = WORKLOADS[name]
    turns: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
    pairs = []
    for framework in frameworks:
        settings = settings_of(path, [f"framework={framework}", *overrides, *extra])
        if settings["framework"] != framework:
            continue
        turns["harness", framework] = "harness", settings
        for baseline in baselines or [""]:
            key = baseline, framework if baseline in ("rllib", ONE_POLICY) else ""
            pairs.append((("harness", framework), key))
            if baseline == ONE_POLICY:
                turns[key] = (
                    "harness",
                    settings_of(path, [f"framework={framework}", *SHARED, *extra]),
                )
            elif baseline:
                turns[key] = baseline, settings
    runs: dict[tuple[str, str], list[Measured]] = {key: [] for key in turns}
    for seed in range(rounds):
        for key, (contender, settings) in turns.items():
            is_done = FINISH_LINES.get(name, is_timed)
            runs[key].append(measure(contender, {"seeds": [seed]} | settings, is_done))
    for ours, theirs in pairs:
        yield [
            name,
            ours[1],
            theirs[0],
            *cells(name, [runs[k] for k in (ours, theirs) if k in runs]),
        ]


def settings_of(path: Path, overrides: list[str]) -> dict[str, Any]:
    """Only what is written. Each contender takes RLlib's defaults for the rest."""
    document = config.load(path, ["stop={time: 1h}", *overrides]).document
    written = document.without(k for k in document.origins if presets.is_from_preset(document, k))
    experiment = config.Experiment.model_validate(written.data)
    return {"algorithm": "PPO"} | experiment.model_dump(
        mode="json", by_alias=True, exclude_unset=True
    )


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
    ratio = f"{statistics.median(ratios):.2f}"
    if len(ratios) > 1:
        ratio += f" ({', '.join(f'{each:.1f}' for each in ratios)})"
    peaks = medians(lambda run: run.peak)
    if name == "churn":
        peaks = [f"{contenders[0][0].lines[n - 1]['memory']:,.0f} at {n}" for n in (100, 300, 500)]
    compared = [figures[1], ratio] if len(contenders) > 1 else ["", ""]
    starts = [f"{statistics.median(r.lines[0]['time'] for r in runs):.1f}" for runs in contenders]
    return [figures[0], *compared, ", ".join(peaks), ", ".join(starts)]


if __name__ == "__main__":
    main()
