"""A program: makes the same update on two devices, from the same weights and minibatches.

    update.py record FRAMEWORK FILE           on the CPU
    update.py replay FRAMEWORK FILE DEVICE    prints how far the results are from those, as JSON

Each is a process of its own, as TensorFlow takes any GPU that it can see.
"""

import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from harness import backends
from harness.config import Experiment
from harness.config.document import Document
from harness.config.loading import expand
from harness.learning.advantages import with_advantages
from harness.learning.interfaces import Coefficients
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.learning.trainer import Trainer
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.probing.probe import probe_env
from harness.runs.checkpoint import Arrays

STEPS, MINIBATCHES, LEARNING_RATE = 100, 4, 1e-3
ENTROPY, KL = 0.01, 0.2
_AIRNET = {"source": "airnet", "args": {"aircraft": 6, "stations": 2}}
_TEAMS = {"stations": {"agents": "bs_*"}, "aircraft": {"agents": "ac_*"}}
_RECURRENT = {"encoder": "attention", "rnn": "lstm", "lstm_cell_size": 32, "critic": "central"}
CASES: dict[str, dict[str, Any]] = {
    "dense PPO": {"env": _AIRNET, "policies": _TEAMS},
    "recurrent APPO with attention": {
        "algorithm": "APPO",
        "env": _AIRNET,
        "policies": _TEAMS,
        "model": _RECURRENT,
    },
    "convolutional PPO": {"env": {"source": f"{__file__}:Brightness"}},
}


class Brightness(gymnasium.Env):
    """Guess the first pixel of a random picture."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._picture = self.np_random.integers(0, 256, (16, 16, 3), np.uint8)
        return self._picture, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._picture, -abs(float(action[0] - self._picture[0, 0, 0] / 255)), True, False, {}


@dataclass
class Update:
    """One policy's update: what went in, and what came out."""

    before: dict[str, Arrays]
    batch: TrainBatch
    minibatches: Minibatches
    after: dict[str, Arrays]
    losses: dict[str, float]


def untuned(settings: dict[str, Any]) -> Experiment:
    """With values that stay the same, so that the reports of two versions can be compared."""
    return expand(Document({"preset": "rllib"} | settings)).experiment


def build(case: str, framework: str, gpus: int = 0) -> Trainer:
    experiment = untuned({"framework": framework} | CASES[case])
    spec = TrialSpec(experiment, probe_env(experiment), TrialPlan(gpus=gpus), seed=0)
    return backends.build_trainer(spec)


def record(trainer: Trainer) -> Update:
    """The update of the last policy."""
    name, learner = list(trainer.learners.items())[-1]
    experiment = trainer.spec.experiment
    rollout = trainer.runners.local_worker.sample(STEPS, trainer.policy_weights()).rollouts[name]
    one_epoch = {"minibatch_size": len(rollout) // MINIBATCHES, "num_epochs": 1}
    training = experiment.settings_of(name).training.model_copy(update=one_epoch)
    batch = TrainBatch.of(with_advantages(rollout, learner, experiment.algorithm, training))
    minibatches = batch.minibatches(training, np.random.default_rng(0))
    before = learner.get_state()
    losses = learner.update(batch, minibatches, Coefficients(LEARNING_RATE, ENTROPY, KL))
    return Update(before, batch, minibatches, learner.get_state(), losses)


def replay(trainer: Trainer, update: Update, lr: float = LEARNING_RATE) -> dict[str, float]:
    """The distance of each result from the recorded one, relative to the recorded change."""
    learner = list(trainer.learners.values())[-1]
    learner.set_state(update.before)
    # In reverse, the sums round differently even on the same device.
    backwards = Minibatches(*(each[:, ::-1].copy() for each in update.minibatches))
    losses = learner.update(update.batch, backwards, Coefficients(lr, ENTROPY, KL))
    after = learner.get_state()
    states = update.before, update.after, after
    distances = {"losses": _distance(0, _flat(update.losses), _flat(losses))}
    distances["weights"] = _distance(*(_flat(each["weights"]) for each in states))
    # Adam's step ignores the scale of a gradient, but its moments do not. Its counts are scalars.
    moments = ({k: v for k, v in each["optimizer"].items() if v.ndim} for each in states)
    return distances | {"gradients": _distance(*map(_flat, moments))}


def _flat(arrays: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.ravel(arrays[key]) for key in sorted(arrays)]).astype(np.float64)


def _distance(start: Any, expected: np.ndarray, found: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected - start))


def main(action: str, framework: str, file: str, device: str = "cpu") -> None:
    if action == "record":
        updates = {case: record(build(case, framework)) for case in CASES}
        Path(file).write_bytes(pickle.dumps({case: vars(each) for case, each in updates.items()}))
        return
    distances = {}
    for case, fields in pickle.loads(Path(file).read_bytes()).items():
        trainer = build(case, framework, gpus=int(device != "cpu"))
        if (devices := {each.device() for each in trainer.learners.values()}) != {device}:
            sys.exit(f"The learners of {case} are on {devices}, not {device}.")
        distances[case] = replay(trainer, Update(**fields))
    print(json.dumps(distances))


if __name__ == "__main__":
    main(*sys.argv[1:])
