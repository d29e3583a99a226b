"""The training loop of PPO and APPO, for both frameworks and every sampler."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from harness import activity, clock
from harness.algorithms.advantages import with_advantages
from harness.algorithms.curriculum import CurriculumProgress
from harness.algorithms.interfaces import (
    Coefficients,
    Learner,
    TrialSpec,
    Update,
    explain_weight_mismatch,
)
from harness.algorithms.league import League
from harness.algorithms.metrics import TrainingMetrics, batch_measures, episode_means, is_zero_sum
from harness.algorithms.minibatches import TrainBatch
from harness.algorithms.return_scaling import ReturnScaling
from harness.algorithms.rollout_worker import PolicyWeights, RolloutResult
from harness.algorithms.runners import Runners
from harness.algorithms.score import ScoreKeeper
from harness.envs.serialization import layout_to_json
from harness.envs.vector.env import MAX_EMPTY_STEPS, normalizers_for
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.normalizer import RunningMeanStd
from harness.errors import TrialError
from harness.runs.checkpoint import Snapshot
from harness.sampling.opponents import FrozenWeights
from harness.sampling.rollout import Rollout
from harness.seeding import Stream

MAX_EMPTY_ITERATIONS = 5
"""How many iterations in a row may give no trainable policy a row."""


class Trainer:
    def __init__(self, spec: TrialSpec, learners: dict[str, Learner], runners: Runners) -> None:
        self.spec, self.learners, self.runners = spec, learners, runners
        self.iteration = 0
        """How many iterations are done."""
        self._settings = {name: spec.experiment.settings_of(name) for name in learners}
        self._kl_coeffs = {name: each.training.kl_coeff for name, each in self._settings.items()}
        self._scalings = {
            name: ReturnScaling(each.training) for name, each in self._settings.items()
        }
        normalizers = normalizers_for(spec.experiment, spec.layout, learning=False)
        self._observation_stats = {name: each.shared for name, each in normalizers.items()}
        self._metrics, self._seconds = TrainingMetrics(), 0.0
        self._score = ScoreKeeper(spec.experiment.score)
        self.curriculum = CurriculumProgress(spec.experiment.curriculum)
        self.league = spec.experiment.self_play and League(spec.experiment.self_play)
        self.last_env_steps, self.evaluation_episodes = 0, list[Episode]()
        """Of the last iteration and the last evaluation."""
        self._empty_iterations, self._drops_info_keys = 0, False
        self._awaits_mask = spec.experiment.env.is_external and spec.experiment.env.requires_mask
        """No check before training can see whether clients send one."""
        self._unapplied_masks: set[str] = set()
        self._fast_path_failures: set[str] = set()
        self._device = _verified_device(spec, learners)
        self._layout_json = layout_to_json(spec.layout)

    def step(self) -> dict[str, Any]:
        """One iteration: sample, compute advantages, update, and report."""
        experiment, started = self.spec.experiment, clock.now()
        if self.curriculum.advance():
            self._metrics.recent = []
            self._score.forget()

        sample = self.runners.sample(self.policy_weights())
        for name, new_stats in sample.observation_stats.items():
            self._observation_stats[name] += new_stats
        sampled = clock.now()

        updates: dict[str, dict[str, float]] = {}
        for names in self._learning_together(sample.rollouts):
            updates |= self._update({name: sample.rollouts[name] for name in names})
        updated = clock.now()
        self._count_if_empty(bool(updates))

        self.iteration += 1
        result = self._report(sample, updates)
        if self.league:
            self.league.add(self.iteration, sample.episode_stats.episodes, self._frozen_weights)
            result.pop("score_sem", None)
            result |= self.league.report()
        elif is_zero_sum(self._metrics.recent, sample.rollouts, self.spec):
            result["zero_sum"] = True
        result["seconds"] = {
            "sampling": sampled - started,
            "learning": updated - sampled,
            "environment": sample.episode_stats.env_seconds / sample.parts,
        }
        if experiment.evaluation.every and self.iteration % experiment.evaluation.every == 0:
            result |= self._evaluate()
        self.judge(result)
        self._seconds += clock.now() - started
        return result | self.runners.drain_status()

    def judge(self, result: dict[str, Any]) -> None:
        """Add the score and the curriculum's outcome. Called again after callbacks add metrics."""
        self._score.update(result, self.iteration)
        self.curriculum.judge(result)

    @property
    def recent_episodes(self) -> list[Episode]:
        """Those that the reported returns are the mean of."""
        return self._metrics.recent

    def policy_weights(self) -> PolicyWeights:
        matchmaking = self.league.matchmaking() if self.league else None
        return PolicyWeights(*self._frozen_weights(), self.curriculum.stage, matchmaking)

    def snapshot(self) -> Snapshot:
        states = {
            name: learner.get_state() | self._scalings[name].get_state()
            for name, learner in self.learners.items()
        }
        for name, stats in self._observation_stats.items():
            states.setdefault(name, {})["normalizer"] = stats.to_arrays()
        metadata = {
            "scores": self._metrics.to_json(),
            "score": episode_means(self._metrics.recent, self.spec)["score"],
            "kl_coeffs": dict(self._kl_coeffs),
            "layout": self._layout_json,
        }
        if self.spec.experiment.curriculum:
            metadata["curriculum"] = self.curriculum.to_json()
        if self.league:
            metadata |= self.league.metadata()
            for name in self.learners:
                states[name] |= self.league.arrays(name)
        metadata |= self._score.metadata(self.iteration)
        return Snapshot(self.spec.experiment.framework, self.iteration, metadata, states)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """A snapshot from `init_from` may lack some policies, and has no optimisers or counters."""
        for name, state in snapshot.policies.items():
            if name in self.learners:
                with explain_weight_mismatch(name):
                    self.learners[name].set_state(state)
                self._scalings[name].set_state(state)
            if name in self._observation_stats:
                self._observation_stats[name] = RunningMeanStd.from_arrays(state["normalizer"])
        if "scores" in snapshot.metadata:
            self._metrics = TrainingMetrics.from_json(snapshot.metadata["scores"])
            self._kl_coeffs |= snapshot.metadata["kl_coeffs"]
        self._score.load(snapshot.metadata)
        if "curriculum" in snapshot.metadata:
            self.curriculum.load(snapshot.metadata["curriculum"])
        if self.league and "league" in snapshot.metadata:
            self.league.load(snapshot.iteration, snapshot.metadata["league"], snapshot.policies)
        self.iteration, self._seconds = snapshot.iteration, snapshot.metadata.get("seconds", 0.0)

    def close(self) -> None:
        self.runners.close()

    def _frozen_weights(self) -> FrozenWeights:
        weights = {name: learner.get_weights() for name, learner in self.learners.items()}
        return FrozenWeights(weights, dict(self._observation_stats))

    def _count_if_empty(self, has_rows: bool) -> None:
        self._empty_iterations = 0 if has_rows else self._empty_iterations + 1
        experiment = self.spec.experiment
        steps = self._empty_iterations * experiment.batch_size
        # Opponents may play on for long after the agents that learn are out.
        has_opponents = self.league or not all(each.learns for each in experiment.blocks.values())
        may_wait = has_opponents and self._metrics.agent_steps_trained and steps < MAX_EMPTY_STEPS
        if self._empty_iterations >= MAX_EMPTY_ITERATIONS and not may_wait:
            raise TrialError(
                f"No trainable policy has had a row to learn from in {self._empty_iterations} "
                f"iterations, or {steps:,} steps. If every agent is done, the environment must end "
                "the episode: set `__all__`. If agents act this seldom, raise "
                "training.train_batch_size."
            )

    def _learning_together(self, rollouts: dict[str, Rollout]) -> list[list[str]]:
        groups: dict[object, list[str]] = defaultdict(list)
        for name in rollouts:
            if self._settings[name].trainable:
                groups[self.learners[name].stack or name].append(name)
        return list(groups.values())

    def _update(self, rollouts: dict[str, Rollout]) -> dict[str, dict[str, float]]:
        """Take the gradient steps of one policy, or of a stack's."""
        algorithm, updates = self.spec.experiment.algorithm, {}
        for name, rollout in rollouts.items():
            training = self._settings[name].training
            rollouts[name] = with_advantages(
                rollout, self.learners[name], algorithm, training, self._scalings[name]
            )
            batch, number = TrainBatch.of(rollouts[name]), list(self.learners).index(name)
            rng = self.spec.rng(Stream.MINIBATCHES, self.iteration, number)
            updates[name] = Update(
                batch, batch.minibatches(training, rng), self._coefficients(name)
            )
        before = {name: self.learners[name].gradient_steps() for name in updates}
        first, *others = updates
        learner, steps = self.learners[first], len(updates[first].minibatches.indices)

        def progress() -> str:
            done, more = learner.gradient_steps() - before[first], f" and {len(others)} more"
            return (
                f"learning policy {first}{more * bool(others)}: gradient step {done:,} of {steps:,}"
            )

        with activity.doing(progress):
            if learner.stack:
                stats = learner.stack.update(updates)
            else:
                stats = {first: learner.update(*updates[first])}
        for name, own in stats.items():
            own["gradient_steps"] = self.learners[name].gradient_steps() - before[name]
            self._after_update(name, rollouts[name], updates[name].coefficients, own)
        return stats

    def _coefficients(self, name: str) -> Coefficients:
        training, env_steps = self._settings[name].training, self._metrics.env_steps
        lr = _scheduled(training.lr, env_steps)
        if training.anneal_lr and not isinstance(training.lr, list):
            lr *= 1 - self.spec.experiment.stop.share_done(self.iteration, env_steps, self._seconds)
        return Coefficients(
            lr, _scheduled(training.entropy_coeff, env_steps), self._kl_coeffs[name]
        )

    def _after_update(
        self, name: str, rollout: Rollout, coefficients: Coefficients, stats: dict[str, float]
    ) -> None:
        """Complete the statistics, and move the target network and the KL coefficient."""
        learner, training = self.learners[name], self._settings[name].training
        if not math.isfinite(stats["total_loss"]):
            raise TrialError(
                f"The loss of policy {name} is {stats['total_loss']} in iteration "
                f"{self.iteration + 1}. Lower training.lr, set training.grad_clip, or scale the "
                "rewards down."
            )
        self._metrics.agent_steps_trained += len(rollout)
        stats |= {"lr": coefficients.lr, "entropy_coeff": coefficients.entropy}
        stats |= batch_measures(rollout)
        if self.spec.experiment.algorithm == "APPO" or not training.vf_clip_param:
            del stats["vf_clip_fraction"]

        is_target_due = (self.iteration + 1) % training.target_network_update_freq == 0
        if self.spec.experiment.algorithm == "APPO" and is_target_due:
            learner.update_target(training.tau)
        if training.use_kl_loss:
            stats["kl_coeff"] = coefficients.kl
            self._kl_coeffs[name] = _adapted_kl_coeff(
                coefficients.kl, stats["kl"], training.kl_target
            )
        else:
            del stats["kl"]

    def _report(
        self, sample: RolloutResult, updates: dict[str, dict[str, float]]
    ) -> dict[str, Any]:
        window = self.spec.experiment.rllib.reporting.metrics_num_episodes_for_smoothing
        self._metrics.add(sample.episode_stats, window)
        info_counts = sample.episode_stats.info_counts
        self._score.observe(self._metrics.recent, info_counts, is_evaluation=False)
        self.last_env_steps = sample.episode_stats.env_steps
        self.curriculum.episodes += len(sample.episode_stats.episodes)
        result: dict[str, Any] = self._metrics.counters() | {"iterations": self.iteration}
        result |= episode_means(self._metrics.recent, self.spec)
        for name in self.learners:
            rows = len(sample.rollouts.get(name, ()))
            result["policies"][name].update(updates.get(name, {}), rows=rows)
        self._unapplied_masks |= sample.unapplied_masks
        if self._unapplied_masks:
            result["unapplied_masks"] = ", ".join(sorted(self._unapplied_masks))
        self._awaits_mask &= not sample.episode_stats.masks_seen
        if self._awaits_mask:
            result["missing_mask"] = self.spec.layout.mask_key
        if with_dropout := [name for name in updates if self.learners[name].has_dropout]:
            result["unapplied_dropout"] = ", ".join(with_dropout)
        failures = {self.learners[name].fast_path_failure for name in updates}
        self._fast_path_failures |= {each for each in failures if each} | sample.fast_path_failures
        if self._fast_path_failures:
            result["fast_path_failures"] = "; ".join(sorted(self._fast_path_failures))
        if sample.episode_stats.agents_outside_team:
            result["agents_outside_team"] = sample.episode_stats.agents_outside_team
        self._drops_info_keys |= sample.episode_stats.drops_info_keys
        if self._drops_info_keys:
            result["dropped_info_keys"] = True
        if self._empty_iterations:
            result["empty_iterations"] = self._empty_iterations
        if sample.cuts_episodes and self.spec.plan.finish_episodes_every:
            result["cut_episodes"] = True
        return result | {"info": sample.episode_stats.info_means(), "learner_device": self._device}

    def _evaluate(self) -> dict[str, Any]:
        episodes = self.spec.experiment.evaluation.episodes
        stats = self.runners.evaluate(episodes, self.policy_weights())
        if stats is None:
            return {"cut_evaluation": True}
        self.evaluation_episodes = stats.episodes
        self._score.observe(stats.episodes, stats.info_counts, is_evaluation=True)
        details = {"episodes": len(stats.episodes), "info": stats.info_means()}
        return {"evaluation": episode_means(stats.episodes, self.spec) | details}


def _verified_device(spec: TrialSpec, learners: dict[str, Learner]) -> str:
    devices = sorted({learner.device() for learner in learners.values()})
    if spec.plan.gpus and "cpu" in devices:
        raise TrialError(
            "A GPU was planned, but the learner's weights are on the CPU. "
            "The trial is stopped rather than left to train slowly."
        )
    return ",".join(devices)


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
