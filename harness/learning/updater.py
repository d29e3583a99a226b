"""An iteration's update: from a batch to its advantages, coefficients and gradient steps."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from harness import activity
from harness.envs.vector.episode_stats import EpisodeStats
from harness.errors import TrialError
from harness.learning.advantages import Discounts, returns_so_far, with_advantages
from harness.learning.batch import Batch
from harness.learning.horizon import Horizon
from harness.learning.learner import Learner, Update
from harness.learning.losses import Coefficients
from harness.learning.metrics import batch_measures
from harness.learning.return_scaling import ReturnScaling
from harness.plan.trial import TrialSpec
from harness.sampling.rollout import Columns, Rollout
from harness.seeding import Stream
from harness.wording import listed


class Done(NamedTuple):
    """How far a trial had come before an iteration."""

    iterations: int
    env_steps: int
    seconds: float


class Updater:
    """It keeps what each policy's updates adapt: the horizon, the scales and the KL coefficient."""

    def __init__(self, spec: TrialSpec) -> None:
        self._spec, names = spec, spec.layout.policies
        self._settings = {name: spec.experiment.settings_of(name) for name in names}
        self._kl_coeffs = {name: each.training.kl_coeff for name, each in self._settings.items()}
        self.scalings = {
            name: ReturnScaling(each.training) for name, each in self._settings.items()
        }
        self._horizons = {
            name: Horizon(has_late_rewards=spec.layout.reward_wait > 0) for name in names
        }

    def gammas(self, done: Done) -> dict[str, float]:
        return {name: self._discounts(name, done).critic.gamma for name in self._settings}

    def forget_lengths(self) -> None:
        """For a change of task: episodes of two tasks may differ in length with no outcome."""
        for horizon in self._horizons.values():
            horizon.shortest = horizon.longest = 0

    def metadata(self) -> dict[str, Any]:
        horizons = {name: asdict(each) for name, each in self._horizons.items()}
        return {"kl_coeffs": dict(self._kl_coeffs), "horizons": horizons}

    def load(self, metadata: dict[str, Any]) -> None:
        self._kl_coeffs |= metadata.get("kl_coeffs", {})
        for name, stored in metadata.get("horizons", {}).items():
            self._horizons[name] = Horizon(**stored)

    def update(
        self, learner: Learner, rollouts: dict[str, Rollout], sampled: EpisodeStats, done: Done
    ) -> dict[str, dict[str, float]]:
        """Take the gradient steps of one policy, or of a stack's."""
        algorithm, training = self._spec.experiment.algorithm, learner.training
        learner.progress, doing = (0, 0), f"learning policy {listed(rollouts, 1)}"

        def progress() -> str:
            taken, steps = learner.progress
            return f"{doing}: gradient step {taken:,} of {steps:,}" if steps else doing

        with activity.doing(progress):
            batch = learner.load(rollouts)
            evaluated = self._evaluated(learner, batch, rollouts, sampled, done)
            discounts = {name: self._discounts(name, done) for name in rollouts}

            def estimated(values: dict[str, Columns]) -> dict[str, Rollout]:
                return {
                    name: with_advantages(
                        rollout,
                        evaluated[name] | values[name],
                        *(algorithm, training, discounts[name], self.scalings[name]),
                    )
                    for name, rollout in rollouts.items()
                }

            updates = {}
            for name, rollout in estimated(evaluated).items():
                number = list(self._settings).index(name)
                rng = self._spec.rng(Stream.MINIBATCHES, done.iterations, number)
                updates[name] = Update(rollout, self._coefficients(name, done), rng)
            estimator = estimated if training.recompute_advantages else None
            stats = learner.update(batch, updates, estimator)
        for name, own in stats.items():
            if not math.isfinite(own["total_loss"]):
                raise TrialError(
                    f"The loss of policy {name} is {own['total_loss']} in iteration "
                    f"{done.iterations + 1}. Lower training.lr, set training.grad_clip, or scale "
                    "the rewards down."
                )
            own["gamma"], own["lambda"] = discounts[name].policy
            self._after_update(name, updates[name].rollout, updates[name].coefficients, own)
        if (done.iterations + 1) % training.target_network_update_freq == 0:
            learner.update_target(training.tau, list(updates))
        return stats

    def _evaluated(
        self,
        learner: Learner,
        batch: Batch,
        rollouts: dict[str, Rollout],
        sampled: EpisodeStats,
        done: Done,
    ) -> dict[str, Columns]:
        """What the networks make of a new batch. Each policy's horizon and scales take it in."""
        training, evaluated = learner.training, learner.evaluate(batch)
        for name, rollout in rollouts.items():
            self._horizons[name].add_batch(rollout, sampled)
            if training.normalize_rewards:
                gamma = self._discounts(name, done).critic.gamma
                self.scalings[name].add_returns(returns_so_far(rollout, gamma))
        tested = [
            n for n in rollouts if training.gamma == "auto" and self._horizons[n].may_be_short
        ]
        if tested or training.anchor_coeff:
            anchored = learner.evaluate_anchors(batch)
            for name in rollouts:
                evaluated[name] |= anchored[name]
                learner.move_anchor(name)
        for name in tested:
            long, scaling = self._discounts(name, done).critic, self.scalings[name]
            self._horizons[name].add_gains(rollouts[name], evaluated[name], long, scaling)
        return evaluated

    def _discounts(self, name: str, done: Done) -> Discounts:
        experiment, training = self._spec.experiment, self._settings[name].training
        share = 1.0 if experiment.origin_of(name) else experiment.stop.share_done(*done)
        return self._horizons[name].discounts(
            training, experiment.algorithm, share, is_game=bool(experiment.self_play)
        )

    def _coefficients(self, name: str, done: Done) -> Coefficients:
        training, env_steps = self._settings[name].training, done.env_steps
        lr = _scheduled(training.lr, env_steps)
        if training.anneal_lr and not isinstance(training.lr, list):
            lr *= 1 - self._spec.experiment.stop.share_done(*done)
        return Coefficients(
            lr, _scheduled(training.entropy_coeff, env_steps), self._kl_coeffs[name]
        )

    def _after_update(
        self, name: str, rollout: Rollout, coefficients: Coefficients, stats: dict[str, float]
    ) -> None:
        """Complete the statistics, and adapt the KL coefficient."""
        training = self._settings[name].training
        stats |= {"lr": coefficients.lr, "entropy_coeff": coefficients.entropy}
        stats |= batch_measures(rollout)
        if self._spec.experiment.algorithm == "APPO" or not training.vf_clip_param:
            del stats["vf_clip_fraction"]
        if training.use_kl_loss:
            stats["kl_coeff"] = coefficients.kl
            self._kl_coeffs[name] = _adapted_kl_coeff(
                coefficients.kl, stats["kl"], training.kl_target
            )
        else:
            del stats["kl"]


def _scheduled(schedule: float | list[tuple[int, float]], env_steps: int) -> float:
    if not isinstance(schedule, list):
        return schedule
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, values))


def _adapted_kl_coeff(coefficient: float, kl: float, target: float) -> float:
    """RLlib's rule for the adaptive KL penalty."""
    if kl > 2 * target:
        return 1.5 * coefficient
    return 0.5 * coefficient if kl < target / 2 else coefficient
