"""A program: trains the same iterations on two devices, each from the same weights and rollouts.

    update.py record FRAMEWORK FILE           on the CPU
    update.py replay FRAMEWORK FILE DEVICE    prints how far the results are from those, as JSON

Each is a process of its own, as TensorFlow takes any GPU that it can see. Both take the paths that
the plan chooses for their device, but a replay on the CPU takes the plain ones.
"""

import json
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from harness import backends
from harness.checks.prepare import freeze
from harness.config.document import Document
from harness.config.loading import expand
from harness.envs.schedule import merged
from harness.hardware import verify
from harness.learning.trainer import Trainer
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.probing.probe import probe_env
from harness.runs.checkpoint import Snapshot
from harness.runs.result import Result

Update = tuple[Snapshot, Snapshot, dict[str, dict[str, float]]]
"""What an iteration began with, what it ended with, and each policy's losses."""

ITERATIONS = 2
"""The first one compiles or captures the update, and the second runs what was kept."""
LEARNING_RATE = 1e-3
_SETTINGS = {
    "training": {"train_batch_size": 100, "num_epochs": 1, "num_minibatches": 4},
    "resources": {"act_on": "cpu"},  # So that both devices learn from the same rollouts.
}
_AIRNET = {
    "env": {"source": "airnet", "args": {"aircraft": 6, "stations": 2}},
    "policies": {"stations": {"agents": "bs_*"}, "aircraft": {"agents": "ac_*"}},
}
_RECURRENT = {"encoder": "attention", "rnn": "lstm", "lstm_cell_size": 32, "critic": "central"}
PICTURES = f"{__file__}:Brightness"
CASES: dict[str, dict[str, Any]] = {
    "dense PPO": _AIRNET,
    "the quick-start's PPO": _AIRNET | {"preset": "standard"},
    "recurrent APPO with attention": _AIRNET | {"algorithm": "APPO", "model": _RECURRENT},
    "convolutional PPO": {"env": {"source": PICTURES}},
}


class Brightness(gymnasium.Env):
    """Guess the first pixel of a random picture."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, shape: Sequence[int] = (16, 16, 3)) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, tuple(shape), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._picture = self.np_random.integers(0, 256, self.observation_space.shape, np.uint8)
        return self._picture, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._picture, -abs(float(action[0] - self._picture[0, 0, 0] / 255)), True, False, {}


def spec_of(settings: dict[str, Any], gpus: int, copies: int = 1) -> TrialSpec:
    """With the paths that the plan would choose. The default preset's values never change, so that
    the reports of two versions can be compared."""
    (trial,) = expand(Document({"preset": "rllib"} | settings)).trials
    layout = probe_env(trial.experiment)
    plan = TrialPlan(envs_per_runner=1 if layout.worlds else copies, gpus=gpus)
    return freeze(trial, layout, plan, verify.take_inventory("auto" if gpus else "none"))[0]


def step(trainer: Trainer) -> Result:
    """Raises if a fast path gave way to the plain one."""
    result = trainer.step()
    if failures := [text for text in result.warnings if "fast path" in text]:
        raise RuntimeError(failures[0])
    return result


def train(
    settings: dict[str, Any], device: str = "cpu", recorded: Sequence[Update] = ()
) -> Iterator[Update]:
    """Each iteration begins with the recorded weights, so that no difference adds up."""
    settings = merged(_SETTINGS, {"training": {"lr": LEARNING_RATE}}, settings)
    with closing(backends.build_trainer(spec_of(settings, int(device != "cpu")))) as trainer:
        for number in range(ITERATIONS):
            trainer.load_snapshot(before := recorded[number][0] if recorded else trainer.snapshot())
            row = step(trainer).row()
            if row["learner_device"] != device:
                raise RuntimeError(f"The learner is on {row['learner_device']}, not {device}.")
            losses = {
                name: {key: value for key, value in each.items() if key.endswith("loss")}
                for name, each in row["policies"].items()
            }
            yield before, trainer.snapshot(), losses


def distances(recorded: Sequence[Update], replayed: Sequence[Update]) -> dict[str, float]:
    """Each result's largest distance from the recorded one, relative to the recorded change."""
    found: dict[str, list[float]] = {"losses": [], "weights": [], "gradients": []}
    for (before, expected, losses), (_, after, theirs) in zip(recorded, replayed, strict=True):
        for name in losses:
            states = [each.policies[name] for each in (before, expected, after)]
            found["losses"].append(_distance(0, _flat(losses[name]), _flat(theirs[name])))
            found["weights"].append(_distance(*(_flat(each["weights"]) for each in states)))
            # Adam's moments show a gradient's scale, and its step does not. Counts are scalars.
            moments = ({k: v for k, v in each["optimizer"].items() if v.ndim} for each in states)
            found["gradients"].append(_distance(*map(_flat, moments)))
    return {part: float(np.max(each)) for part, each in found.items()}


def _flat(arrays: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.ravel(arrays[key]) for key in sorted(arrays)]).astype(np.float64)


def _distance(start: Any, expected: np.ndarray, found: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected - start))


def main(action: str, framework: str, file: str, device: str = "cpu") -> None:
    cases = {name: each | {"framework": framework} for name, each in CASES.items()}
    if action == "record":
        Path(file).write_bytes(pickle.dumps({name: list(train(cases[name])) for name in cases}))
        return
    found, paths = {}, {"resources": {"fast_paths": device != "cpu"}}
    for name, recorded in pickle.loads(Path(file).read_bytes()).items():
        found[name] = distances(recorded, list(train(cases[name] | paths, device, recorded)))
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
