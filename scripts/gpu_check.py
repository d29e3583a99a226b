"""The steps of scripts/gpu-check. Prints a line for each, and exits 1 if any fails.

--rehearse runs them on the CPU, with no time limit. That checks this script, and no GPU.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
REHEARSING = "--rehearse" in sys.argv
DEADLINE = time.monotonic() + (86_400 if REHEARSING else 460)
GPU, DEVICE = ("none", "cpu") if REHEARSING else ("required", "gpu:0")
SHORT = ["stop.iterations=3", "training.train_batch_size=400"]
LARGE = ["env.args.aircraft=40", "training.minibatch_size=16384", "model.attention_size=64"]


def harness(*arguments: Any, **env: str) -> str:
    seconds = DEADLINE - time.monotonic()
    assert seconds > 1, "out of time"
    line = ["timeout", "--kill-after=10", f"{seconds:.0f}", sys.executable, "-m", "harness"]
    result = subprocess.run(
        [*line, *map(str, arguments)], capture_output=True, text=True, env=os.environ | env
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout


def train(run: Path, config: str, *settings: str, gpu: str = GPU) -> list[dict[str, Any]]:
    sets = (part for each in (f"resources.gpu={gpu}", *settings) for part in ("--set", each))
    harness("train", CONFIGS / config, "--out", run, *sets)
    return trials(run, "cpu" if gpu == "none" else DEVICE)


def trials(run: Path, device: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = json.loads((run / "summary.json").read_text())["trials"]
    assert {trial["learner_device"] for trial in found} == {device}, found
    return found


def doctor(folder: Path) -> str:
    if REHEARSING:
        return "skipped"
    found = json.loads(harness("doctor", "--native", "--json"))
    return "; ".join([found["links"][0]["detail"], *found["warnings"]])


def ppo(folder: Path) -> str:
    return str(train(folder / "ppo", "quickstart.yaml", *SHORT)[0]["verdict"])


def appo_with_lstm(folder: Path) -> str:
    settings = ["algorithm=APPO", "model.use_lstm=true", "model.critic=central", *SHORT]
    return str(train(folder / "appo", "quickstart.yaml", *settings)[0]["verdict"])


def packed_sweep(folder: Path) -> str:
    share = [] if REHEARSING else ["resources.gpus_per_trial=0.33"]
    train(folder / "sweep", "quickstart.yaml", "seeds=[0, 1, 2]", *share, *SHORT)
    plan = json.loads((folder / "sweep/plan.json").read_text())["plan"]
    own = plan["trials"]["trial_000"]
    assert plan["concurrent_trials"] > 1, "the trials did not run together"
    cap = (own["gpu_memory"] or 0) >> 20
    return f"{plan['concurrent_trials']} at once, each with {own['gpus']} GPU and {cap:,} MiB"


def resumed_with_the_card_hidden(folder: Path) -> str:
    harness("resume", folder / "ppo", "--set", "stop.iterations=5", CUDA_VISIBLE_DEVICES="")
    (trial,) = trials(folder / "ppo", "cpu")
    assert trial["iterations"] == 5, trial
    return "iterations 4 and 5 ran on the CPU"


def attention_on_gpu_and_cpu(folder: Path) -> str:
    seconds, verdicts = [], []
    for number, gpu in enumerate((GPU, "none")):
        run, size = folder / f"attention-{number}", SHORT if REHEARSING else LARGE
        verdicts += [
            train(run, "airnet_attention.yaml", *size, "stop.iterations=3", gpu=gpu)[0]["verdict"]
        ]
        rows = map(json.loads, (run / "tune/trial_000/result.json").read_text().splitlines()[1:])
        seconds.append(statistics.median(row["seconds"]["learning"] for row in rows))
    return "learning takes {:.2f} s an iteration, and {:.2f} s on the CPU. {}".format(
        *seconds, verdicts[0]
    )


def main() -> int:
    failures = 0
    steps = doctor, ppo, appo_with_lstm, packed_sweep, resumed_with_the_card_hidden
    with tempfile.TemporaryDirectory() as folder:
        for step in (*steps, attention_on_gpu_and_cpu):
            started = time.monotonic()
            try:
                outcome = f"ok: {step(Path(folder))}"
            except (AssertionError, OSError) as error:
                outcome, failures = f"FAILED: {error}", failures + 1
            name = step.__name__.replace("_", " ")
            print(f"{name} ({time.monotonic() - started:.0f} s) {outcome}", flush=True)
    print("A rehearsal: no GPU was used." if REHEARSING else f"{failures} steps failed.")
    return min(1, failures)


if __name__ == "__main__":
    sys.exit(main())
