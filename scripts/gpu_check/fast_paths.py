"""A program: times each fast path against the plain one, and prints the seconds as JSON.

Usage: fast_paths.py FRAMEWORK GPUS. With 0 GPUs, it leaves out the paths that need one.
"""

import json
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import backends, usercode
from harness.plan.resources import TrialPlan
from harness.plan.trial import FastPaths, TrialSpec
from harness.probing.probe import probe_env
from scripts.gpu_check.update import untuned

ITERATIONS, SHARED = 3, frozenset({"shared"})
PLAIN = FastPaths()
_AIRNET = {"env": {"source": "airnet", "args": {"aircraft": 14, "stations": 2}}}
_AIRNET["training"] = {"train_batch_size": 200, "num_epochs": 4}
_PICTURES = {
    "env": {"source": f"{Path(__file__).parents[1]}/benchmarks/overheads.py:Pictures"},
    "training": {"train_batch_size": 512, "minibatch_size": 256, "num_epochs": 2},
}
_VMAS = {"scenario": "navigation", "num_envs": 2048, "max_steps": 100, "device": "cuda"}


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    part: str
    """`sampling` or `learning`."""
    fast: FastPaths | None
    """None stacks all the policies."""
    plain: FastPaths = PLAIN
    fast_settings: dict[str, Any] = field(default_factory=dict)
    needs_gpu: bool = True


def cases(framework: str) -> dict[str, Case]:
    bfloat16 = {"training": _PICTURES["training"] | {"precision": "bfloat16"}}
    found = {
        "stacked policies": Case(
            _AIRNET | {"policies": "per_agent"}, "learning", None, needs_gpu=False
        ),
        "images as bytes": Case(
            _PICTURES, "learning", FastPaths(keeping_bytes=SHARED), needs_gpu=False
        ),
        "bfloat16": Case(_PICTURES, "learning", PLAIN, fast_settings=bfloat16, needs_gpu=False),
        "acting on the GPU": Case(_PICTURES, "sampling", FastPaths(acting_on_gpu=SHARED)),
    }
    if framework == "tensorflow":
        stacked = FastPaths(stacks=(("shared",),))
        return found | {
            "XLA": Case(_AIRNET, "learning", replace(stacked, compiles_on_gpu=True), stacked)
        }
    graphs, recurrent = FastPaths(compiles_on_gpu=True), {"rnn": "lstm", "encoder": "attention"}
    found["CUDA graphs"] = Case(_AIRNET, "learning", graphs)
    found["CUDA graphs, recurrent"] = Case(_AIRNET | {"model": recurrent}, "learning", graphs)
    if usercode.is_installed("vmas"):
        settings = {"env": {"source": "vmas:make_env", "args": _VMAS, "batched": True}}
        settings["training"] = {"train_batch_size": 32768, "num_minibatches": 4, "num_epochs": 1}
        on_host = FastPaths(acting_on_gpu=SHARED)
        found["sampling on the GPU"] = Case(
            settings, "sampling", replace(on_host, samples_on_gpu=True), on_host
        )
    return found


def seconds(settings: dict[str, Any], part: str, paths: FastPaths | None, gpus: int) -> float:
    """The median, without the first iteration. Raises if a fast path gave way to the plain one."""
    experiment = untuned(settings)
    layout = probe_env(experiment)
    plan = TrialPlan(envs_per_runner=1 if layout.worlds else 8, gpus=gpus)
    spec = TrialSpec(experiment, layout, plan, 0, paths=paths or FastPaths(like_policies(layout)))
    with closing(backends.build_trainer(spec)) as trainer:
        results = [trainer.step() for _ in range(1 + ITERATIONS)]
    if failures := [text for text in results[-1].warnings if "fast path" in text]:
        raise RuntimeError(failures[0])
    return round(statistics.median(each.seconds[part] for each in results[1:]), 4)


def like_policies(layout: Any) -> tuple[tuple[str, ...], ...]:
    stacks: dict[tuple[int, str], list[str]] = {}
    for name, policy in layout.policies.items():
        stacks.setdefault((policy.size, str(policy.actions.space)), []).append(name)
    return tuple(map(tuple, stacks.values()))


def timings(framework: str, gpus: int) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, case in cases(framework).items():
        if case.needs_gpu and not gpus:
            continue
        settings = {"framework": framework} | case.settings
        try:
            plain = seconds(settings, case.part, case.plain, gpus)
            fast = seconds(settings | case.fast_settings, case.part, case.fast, gpus)
            found[name] = {"part": case.part, "plain_seconds": plain, "fast_seconds": fast}
        except Exception as error:  # The other paths' figures are still worth having.
            found[name] = {"error": f"{type(error).__name__}: {error!s:.300}"}
    return found


if __name__ == "__main__":
    print(json.dumps(timings(sys.argv[1], int(sys.argv[2]))))
