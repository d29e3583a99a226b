"""Predicts an iteration's seconds, from the environment's measured step and the networks' sizes.

The constants were fitted on a Zen 5 core, except the GPU's, which are guesses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from harness.config import Experiment, Model
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.models.spec import POLICY, NetworkSpec

_PASS, _ROW, _INPUT = 75e-6, 0.4e-6, 4e-9
"""Of acting: for each policy's forward pass, each row in it, and each number in a row."""
_GRADIENT_STEP, _LOADED_INPUT, _SENT_INPUT = 0.15e-3, 3e-9, 3e-9
_ESTIMATE, _ESTIMATED_ROW = 0.2e-3, 0.1e-6
"""Of the advantages, for each policy and each of its rows."""
_MULTIPLICATION, _MULTIPLICATION_ON_GPU = 1 / 60e9, 1 / 2e12
_THREAD_GAIN = 0.75
"""Of each of the learner's threads after the first."""
_ATTENTION_OVERHEAD, _ATTENTION_ARITHMETIC = 3, 1.5
"""Against dense layers: for each call, as with an RNN, and for each multiplication."""
_CUSTOM_MULTIPLICATIONS, _CUSTOM_OVERHEAD = 50_000, 6
"""A custom model's size is unknown, and each call of it costs so many times one of ours."""
_RLLIB_ROW = 100e-6
_ITERATION, _REQUEST = 8e-3, 1e-3
"""In the learner's process: to report an iteration, and to get a runner's part of a batch."""
_LEAST_PART = 4e-3
"""A runner's part of a batch must take so long to be worth sending."""
_TRIAL = 1.0
"""To start a trial's processes, and to end them."""


@dataclass(frozen=True)
class Workload:
    """What a trial's work costs on one core. The defaults are those of a usual simulator."""

    step: float = 1e-3
    """For each step of the environment, with what is done for its agents."""
    passes: float = _PASS
    """For each step of all a runner's copies together."""
    serial_learning: float = 0.01
    multiplications: float = 1e9
    """These two are of an iteration's update."""
    episode_steps: int | None = None
    sending: float = 0.0
    """For each step that a runner hands to the learner."""

    @classmethod
    def of(cls, experiment: Experiment, layout: EnvLayout, sampler: str) -> "Workload":
        step, passes = layout.step_seconds, dict[object, float]()
        serial = learned = sending = 0.0
        for name, policy in layout.policies.items():
            settings = experiment.settings_of(name)
            size, whole, overhead = _size_of(policy, settings.model)
            row = _RLLIB_ROW if sampler == "rllib" else _ROW
            step += policy.rows_per_step * (row + policy.size * _INPUT + size * _MULTIPLICATION)
            kind = name if settings.model.custom else size  # Like policies act and learn as one.
            if settings.trainable:
                rows = math.ceil(experiment.batch_size * policy.rows_per_step)
                epochs = settings.training.num_epochs
                steps = epochs * settings.training.minibatch_count(rows)
                sending += policy.rows_per_step * policy.size * _SENT_INPUT
                serial += rows * policy.size * _LOADED_INPUT
                serial += 0 if kind in passes else steps * overhead * _GRADIENT_STEP
                estimates = epochs if settings.training.recompute_advantages else 1
                serial += estimates * (overhead * _ESTIMATE + rows * _ESTIMATED_ROW)
                learned += rows * (whole * (1 + 3 * epochs) + (whole - size) * (estimates - 1))
            passes[kind] = overhead * _PASS
        each_pass = sum(passes.values()) / (layout.worlds.count if layout.worlds else 1)
        return cls(step, each_pass, serial, learned, layout.episode_steps, sending)

    def sampling(self, steps: int, envs: int) -> float:
        return steps * (self.step + self.passes / envs)

    def runners_worth_having(self, batch: int, least_steps: int) -> int:
        """With more, the learner takes longer to collect their parts than one takes to sample.

        A part has `least_steps` if the batch grows. A power of two seldom changes with the noise in
        the measured step.
        """
        whole, part = self.sampling(batch, 1), self.sampling(least_steps, 1)
        collected = round(math.log2(max(math.sqrt(whole / _REQUEST), part / _REQUEST)))
        return 1 << max(0, min(collected, int(math.log2(whole / _LEAST_PART))))

    def iteration(
        self, batch: int, runners: int, envs: int, ahead: float, cores: int, threads: int | None
    ) -> float:
        """`threads` are the learner's, or None if it has a GPU."""
        sampling = self.sampling(batch, envs) + (batch * self.sending if runners else 0)
        arithmetic = self.multiplications * (_MULTIPLICATION if threads else _MULTIPLICATION_ON_GPU)
        serial = self.serial_learning + _ITERATION + runners * _REQUEST
        learning = serial + arithmetic / (1 + _THREAD_GAIN * ((threads or 1) - 1))
        each = sampling / max(1, runners)
        on_all_cores = (sampling + serial + (arithmetic if threads else 0)) / cores
        return max(each, learning + (1 - ahead) * each, on_all_cores)


def epoch_seconds(experiment: Experiment, layout: EnvLayout) -> float:
    """What an epoch takes on one core, for each step of the environment."""
    return sum(
        policy.rows_per_step
        * (_ROW + 4 * _MULTIPLICATION * _size_of(policy, experiment.settings_of(name).model)[1])
        for name, policy in layout.policies.items()
        if experiment.learns(name)
    )


def _size_of(policy: PolicySpaces, model: Model) -> tuple[int, int, int]:
    """A row's multiplications in acting and in both towers, and the overhead of a call."""
    if model.custom:
        return _CUSTOM_MULTIPLICATIONS, 2 * _CUSTOM_MULTIPLICATIONS, _CUSTOM_OVERHEAD
    towers = NetworkSpec.of(policy, model).towers
    whole = sum(each.multiplications for each in towers.values())
    attends = model.attends and policy.observations.lists
    whole = round(whole * _ATTENTION_ARITHMETIC) if attends else whole
    return towers[POLICY].multiplications, whole, _ATTENTION_OVERHEAD if attends or model.rnn else 1


def run_seconds(experiment: Experiment, iteration: float) -> float | None:
    """How long a trial takes to meet a rule of `stop` that it is sure to meet, if it has one."""
    share = experiment.stop.share_done(1, experiment.batch_size, iteration)
    return iteration / share if share else None


def study_seconds(trials: Sequence[float], at_once: int) -> float:
    """From each trial's seconds."""
    turns = math.ceil(len(trials) / at_once)
    return turns * _TRIAL + max(*trials, turns * fmean(trials))
