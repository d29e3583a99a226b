"""A program: times each fast path against the plain one, and prints the seconds as JSON.

Usage: fast_paths.py FRAMEWORK GPUS. With 0 GPUs, it leaves out the paths that need one.
"""

import json
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from harness import backends, usercode
from harness.envs.schedule import merged
from harness.plan.trial import FastPaths, TrialSpec
from scripts.gpu_check.update import PICTURES, spec_of, step

ITERATIONS, COPIES = 3, 8
_AIRNET = {
    "env": {"source": "airnet", "args": {"aircraft": 14, "stations": 2}},
    # Eight gradient steps, as the standard preset takes for many agents.
    "training": {"train_batch_size": 200, "num_epochs": 2, "num_minibatches": 4},
}
_PICTURES = {
    "env": {"source": PICTURES, "args": {"shape": [84, 84, 4]}},
    "training": {"train_batch_size": 512, "minibatch_size": 256, "num_epochs": 2},
}
_VMAS_ARGS = {"scenario": "navigation", "num_envs": 2048, "max_steps": 100, "device": "cuda"}
_VMAS = {
    "env": {"source": "vmas:make_env", "args": _VMAS_ARGS, "batched": True},
    "training": {"train_batch_size": 32768, "num_minibatches": 4, "num_epochs": 1},
}


@dataclass(frozen=True)
class Case:
    settings: dict[str, Any]
    """Those with which the plan chooses the fast path."""
    part: str
    """`sampling` or `learning`."""
    plain: dict[str, Any] | str
    """The settings that turn the path off, or else its field of FastPaths."""
    needs_gpu: bool = True


def cases(framework: str) -> dict[str, Case]:
    per_agent, plain = _AIRNET | {"policies": "per_agent"}, {"resources": {"fast_paths": False}}
    bfloat16 = merged(_PICTURES, {"training": {"precision": "bfloat16"}})
    on_gpu = _PICTURES | {"resources": {"act_on": "gpu"}}
    compiled = "XLA" if framework == "tensorflow" else "CUDA graphs"
    found = {
        "stacked policies": Case(per_agent, "learning", plain, False),
        "images as bytes": Case(_PICTURES, "learning", "keeping_bytes", False),
        "bfloat16": Case(bfloat16, "learning", {"training": {"precision": "float32"}}, False),
        "acting on the GPU": Case(on_gpu, "sampling", {"resources": {"act_on": "cpu"}}),
        compiled: Case(_AIRNET, "learning", "compiles_on_gpu"),
    }
    for kind, model in (("attention", {"encoder": "attention"}), ("recurrent", {"rnn": "lstm"})):
        found[f"{compiled}, {kind}"] = replace(found[compiled], settings=_AIRNET | {"model": model})
    if framework == "torch" and usercode.is_installed("vmas"):
        found["sampling on the GPU"] = Case(_VMAS, "sampling", "samples_on_gpu")
    return found


def specs(case: Case, framework: str, gpus: int) -> tuple[TrialSpec, TrialSpec]:
    """The plain one and the fast one."""
    fast = spec_of(settings := case.settings | {"framework": framework}, gpus, COPIES)
    if not isinstance(case.plain, str):
        return spec_of(merged(settings, case.plain), gpus, COPIES), fast
    if not getattr(fast.paths, case.plain):
        raise RuntimeError("The plan has not chosen this path.")
    off = {case.plain: getattr(FastPaths(), case.plain)}
    return replace(fast, paths=replace(fast.paths, **off)), fast


def seconds(spec: TrialSpec, part: str) -> float:
    """The median, without the first iteration."""
    with closing(backends.build_trainer(spec)) as trainer:
        results = [step(trainer) for _ in range(1 + ITERATIONS)]
    return round(statistics.median(each.seconds[part] for each in results[1:]), 4)


def timings(framework: str, gpus: int) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, case in cases(framework).items():
        if case.needs_gpu and not gpus:
            continue
        try:
            plain, fast = (seconds(each, case.part) for each in specs(case, framework, gpus))
            found[name] = {"part": case.part, "plain_seconds": plain, "fast_seconds": fast}
        except Exception as error:  # The other paths' figures are still worth having.
            found[name] = {"error": f"{type(error).__name__}: {error!s:.300}"}
    return found


if __name__ == "__main__":
    print(json.dumps(timings(sys.argv[1], int(sys.argv[2]))))
