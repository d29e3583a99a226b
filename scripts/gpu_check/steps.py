"""The steps. Each returns a line of text and its figures, or raises StepFailed."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.hardware.gpu_smoke_runner import COMPILING_SECONDS, run_kernel
from harness.usercode import is_installed

Figures = dict[str, Any]
Outcome = tuple[str, Figures]

SHORT = ["stop.iterations=3", "training.train_batch_size=400"]
LARGE = ["env.args.aircraft=40", "training.minibatch_size=16384", "model.attention_size=64"]
PASS_MARK = 1250
"""For the quick-start, which reaches about 1,350 on the CPU. A random policy scores 1,040."""
TOLERANCE = 0.02
"""For the distance between two updates, as a share of the CPU's update."""
CONFIGS = Path(__file__).parents[2] / "configs"
WORKLOADS = {
    "airnet": ("airnet_ppo.yaml", "harness"),
    "pistonball": ("pistonball.yaml", "supersuit"),
    "vmas": ("vmas_navigation.yaml", "vmas"),
}
"""Each one's file in CONFIGS, which .dockerignore must let into the image, and its package."""
BUSY_PERCENT = 80
"""The goal on airnet, for the cores or the GPU, whichever is the busier."""
_SECONDS_TO_STOP = 20


class StepFailed(Exception):
    def __init__(self, text: str, figures: Figures | None = None) -> None:
        super().__init__(text)
        self.figures = figures or {}


class Check:
    """Runs the steps' commands in `folder`, within one time limit."""

    def __init__(self, folder: Path, framework: str, is_rehearsal: bool, seconds: float) -> None:
        self.folder, self.framework, self.is_rehearsal = folder, framework, is_rehearsal
        self.deadline = time.monotonic() + seconds - _SECONDS_TO_STOP

    def python(self, *arguments: Any, **env: str) -> str:
        if (seconds := self.deadline - time.monotonic()) < 1:
            raise StepFailed("Out of time. --minutes raises the limit.")
        limit = ["timeout", "--foreground", "--kill-after=10", f"{seconds:.0f}"]
        result = subprocess.run(
            [*limit, sys.executable, "-P", "-m", *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | env,
        )
        if result.returncode:
            is_late = time.monotonic() > self.deadline - 1
            cause = "Out of time. --minutes raises the limit." if is_late else "It failed."
            output = "\n".join(result.stdout.splitlines()[-30:] + result.stderr.splitlines()[-40:])
            raise StepFailed(f"{cause} Exit {result.returncode}:\n{output}")
        return result.stdout

    def train(
        self, name: str, *settings: str, on_gpu: bool = True, file: str | None = None
    ) -> dict[str, Any]:
        """Train a file of configs/, or the quick-start, and return its first trial's summary."""
        gpu = "required" if on_gpu and not self.is_rehearsal else "none"
        settings = (f"framework={self.framework}", f"resources.gpu={gpu}", *settings)
        sets = (part for each in settings for part in ("--set", each))
        files = [CONFIGS / file] if file else []
        self.python("harness", "train", *files, "--out", self.folder / name, *sets)
        return self.trial(name, on_gpu=on_gpu)

    def trial(self, name: str, *, on_gpu: bool) -> dict[str, Any]:
        trials: list[dict[str, Any]] = self.read(name, "summary.json")["trials"]
        wanted = "gpu:0" if on_gpu and not self.is_rehearsal else "cpu"
        if (devices := {trial["learner_device"] for trial in trials}) != {wanted}:
            raise StepFailed(f"The learners were on {devices}, not {wanted}.")
        if given_up := [
            text for each in trials for text in each["warnings"] if "fast path" in text
        ]:
            raise StepFailed(given_up[0])
        return trials[0]

    def read(self, name: str, file: str) -> Any:
        return json.loads((self.folder / name / file).read_text())

    def gpu_variables(self) -> dict[str, str]:
        """They select the GPU that `learns` trained on, if that step has run."""
        has_run = (self.folder / "learns/plan.json").exists()
        return self.read("learns", "plan.json")["plan"]["gpu_variables"] if has_run else {}

    def timings(self, name: str) -> Figures:
        """The first iteration, which compiles, and the medians of the others."""
        lines = (self.folder / name / "tune/trial_000/result.json").read_text().splitlines()
        first, *rows = map(json.loads, lines)
        rows = rows or [first]
        figures = {"first_iteration_seconds": first["seconds"]["total"]}
        for part in ("sampling", "learning"):
            figures[f"{part}_seconds"] = statistics.median(row["seconds"][part] for row in rows)
        for device, key in (("cpu", "utilisation"), ("gpu", "utilisation"), ("gpu", "memory_mib")):
            if values := [row[device][key] for row in rows if key in row.get(device, {})]:
                figures[f"{device}_{key}"] = statistics.median(values)
        figures["runners"] = rows[-1]["live_runners"]
        return {key: round(value, 3) for key, value in figures.items()}


def doctor(check: Check) -> Outcome:
    if check.is_rehearsal:
        if not (run := run_kernel(check.framework, "cpu")).passed:
            raise StepFailed(run.output)
        return "The test kernel runs on the CPU. The other links need a GPU.", {}
    print("  A GPU that is newer than the framework can take many minutes here.", flush=True)
    check.deadline += COMPILING_SECONDS
    found: dict[str, Any] = {"warnings": []}
    try:
        found = json.loads(
            check.python("harness", "doctor", "--native", "--json", "--framework", check.framework)
        )
    finally:
        # The later steps have kernels of their own to compile.
        if not any("The driver compiles" in text for text in found["warnings"]):
            check.deadline -= COMPILING_SECONDS
    return "; ".join([found["links"][0]["detail"], *found["warnings"]]), {}


def learns(check: Check) -> Outcome:
    trial = check.train("learns")
    gpus = check.read("learns", "plan.json")["hardware"]["gpus"]
    figures = {"gpu": gpus[0]["name"] if gpus else None, "return": round(trial["return_mean"], 1)}
    figures |= check.timings("learns")
    text = f"The quick-start's return is {figures['return']:,.0f}, and the mark {PASS_MARK:,}."
    if trial["return_mean"] < PASS_MARK:
        raise StepFailed(text, figures)
    return f"{text} {trial['verdict']}", figures


def update_equals_the_cpus(check: Check) -> Outcome:
    file, program = check.folder / "updates.pickle", "scripts.gpu_check.update"
    # With 10 bits of mantissa, TF32 would need a tolerance that hides real faults.
    env = {"NVIDIA_TF32_OVERRIDE": "0"} | check.gpu_variables()
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    check.python(program, "record", check.framework, file, **hidden)
    device, env = ("cpu", hidden) if check.is_rehearsal else ("gpu:0", env)
    printed = check.python(program, "replay", check.framework, file, device, **env)
    return judge_updates(json.loads(printed.splitlines()[-1]))


def judge_updates(distances: dict[str, dict[str, float]]) -> Outcome:
    beyond = [
        f"the {part} of {case} by {distance:.1%}"
        for case, parts in distances.items()
        for part, distance in parts.items()
        if not distance <= TOLERANCE
    ]
    if beyond:
        raise StepFailed(f"These differ from the CPU's: {'; '.join(beyond)}.", distances)
    worst = max(distance for parts in distances.values() for distance in parts.values())
    return f"They differ by {worst:.1e} at most, and {TOLERANCE} is allowed.", distances


def appo_with_lstm(check: Check) -> Outcome:
    settings = ["algorithm=APPO", "model.rnn=lstm", "model.critic=central", *SHORT]
    return check.train("appo", *settings)["verdict"], check.timings("appo")


def packed_sweep(check: Check) -> Outcome:
    share = [] if check.is_rehearsal else ["resources.gpus_per_trial=0.33"]
    check.train("sweep", "seeds=[0, 1, 2]", *share, *SHORT)
    plan = check.read("sweep", "plan.json")["plan"]
    at_once, own = plan["concurrent_trials"], plan["trials"]["trial_000"]
    if at_once < 2:
        raise StepFailed("The trials did not run together.")
    cap = (own["gpu_memory"] or 0) >> 20
    text = f"{at_once} at once, each with {own['gpus']} GPU and {cap:,} MiB."
    return text, check.timings("sweep")


def resumes_with_the_gpu_hidden(check: Check) -> Outcome:
    run = check.folder / "appo"
    if not run.exists():
        raise StepFailed("It needs the run of appo_with_lstm.")
    settings = ("--set", "stop.iterations=5", "--set", "resources.gpu=auto")
    check.python("harness", "resume", run, *settings, CUDA_VISIBLE_DEVICES="", HARNESS_GPU="")
    if (iterations := check.trial("appo", on_gpu=False)["iterations"]) != 5:
        raise StepFailed(f"It ended at iteration {iterations}, not 5.")
    return "Iterations 4 and 5 ran on the CPU.", {}


def quickstart_on_gpu_and_cpu(check: Check) -> Outcome:
    return _on_both(check, "quickstart", f"stop.iterations={3 if check.is_rehearsal else 10}")


def attention_on_gpu_and_cpu(check: Check) -> Outcome:
    size = SHORT if check.is_rehearsal else LARGE
    return _on_both(check, "attention", "model.encoder=attention", *size, "stop.iterations=3")


def _on_both(check: Check, name: str, *settings: str) -> Outcome:
    figures = {}
    for device in ("gpu", "cpu"):
        run = f"{name}-{device}"
        check.train(run, *settings, "evaluation.final_episodes=0", on_gpu=device == "gpu")
        figures[device] = check.timings(run)
    if check.is_rehearsal:
        return "Both runs were on the CPU, so neither wins.", figures
    return judge_devices(figures)


def judge_devices(figures: Figures) -> Outcome:
    """A CPU that wins is no failure: a small update may not be worth the trip to the GPU."""
    gpu, cpu = (figures[device]["learning_seconds"] for device in ("gpu", "cpu"))
    text = f"An update takes {gpu:.3f} s on the GPU, and {cpu:.3f} s on the CPU."
    if cpu < gpu:
        return f"{text} The CPU wins: train such experiments with resources.gpu: none.", figures
    return f"{text} The GPU wins.", figures


def fast_paths(check: Check) -> Outcome:
    env = {"CUDA_VISIBLE_DEVICES": ""} if check.is_rehearsal else check.gpu_variables()
    gpus = int(not check.is_rehearsal)
    printed = check.python("scripts.gpu_check.fast_paths", check.framework, gpus, **env)
    return judge_fast_paths(json.loads(printed.splitlines()[-1]))


def judge_fast_paths(figures: Figures) -> Outcome:
    if errors := [f"{name}: {each['error']}" for name, each in figures.items() if "error" in each]:
        timed = {name: each for name, each in figures.items() if "error" not in each}
        raise StepFailed("\n".join(errors), timed)
    gains = (
        f"{n} {each['plain_seconds'] / each['fast_seconds']:.1f}" for n, each in figures.items()
    )
    return f"Times as fast as the plain path: {'; '.join(gains)}.", figures


def utilisation(check: Check) -> Outcome:
    """A low figure is no failure: it depends on the cores beside the GPU."""
    vmas = [] if check.is_rehearsal else ["env.args.device=cuda", "env.args.num_envs=4096"]
    limit = "iterations: 2, time: null" if check.is_rehearsal else "iterations: null, time: 15"
    figures, lines = {}, []
    for name, (file, package) in WORKLOADS.items():
        if not is_installed(package) or (name == "vmas" and check.framework != "torch"):
            lines.append(f"{name} is left out, as it needs {package} and its framework.")
            continue
        settings = [f"stop={{{limit}, env_steps: null}}", "evaluation={final_episodes: 0}"]
        settings += vmas if name == "vmas" else []
        if check.is_rehearsal:
            settings.append(f"training.train_batch_size={20 if name == 'airnet' else 400}")
        lines.append(f"{name}: {check.train(name, *settings, file=file)['verdict']}")
        figures[name] = check.timings(name)
    return " ".join([judge_use(figures["airnet"]), *lines]), figures


def judge_use(figures: Figures) -> str:
    used = {
        "the cores": figures.get("cpu_utilisation", 0),
        "the GPU": figures.get("gpu_utilisation", 0),
    }
    limit = max(used, key=used.__getitem__)
    verdict = "meets" if used[limit] >= BUSY_PERCENT else "misses"
    return f"On airnet, {used[limit]:.0f}% of {limit} {verdict} the goal of {BUSY_PERCENT}%."


STEPS: dict[str, Callable[[Check], Outcome]] = {
    step.__name__: step
    for step in (
        doctor,
        learns,
        update_equals_the_cpus,
        appo_with_lstm,
        packed_sweep,
        resumes_with_the_gpu_hidden,
        quickstart_on_gpu_and_cpu,
        attention_on_gpu_and_cpu,
        fast_paths,
        utilisation,
    )
}
