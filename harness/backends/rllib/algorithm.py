"""The iteration that both frameworks, both algorithms and both samplers run.

RLlib's own iterations read different settings on each stack: TensorFlow's PPO ignores grad_clip
and its APPO minibatch_size, and PyTorch's PPO a policy's own gamma. This one gives each setting
one meaning, and leaves the losses, the runners and the callbacks to RLlib.
"""

import math
import os
from functools import partial
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm

from harness import activity, clock
from harness.algorithms import minibatches as batches
from harness.algorithms.interfaces import PolicyLearner, TrialSpec, explain_weight_mismatch
from harness.algorithms.metrics import TrainingMetrics, means
from harness.backends.rllib.env_runner import MINIBATCHES, PolicyWeights
from harness.backends.rllib.runner_group import RunnerGroup
from harness.envs.serialization import layout_to_json
from harness.envs.vector.env import normalizers_for
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.normalizer import RunningMeanStd
from harness.errors import TrialError
from harness.runs.checkpoint import Snapshot
from harness.sampling.rollout import ADVANTAGES, TARGETS, Columns, join_by_policy


class Loop:
    """A mixin for RLlib's PPO and APPO. A back end supplies the two methods at the end."""

    env_runner: Any
    env_runner_group: Any
    iteration: Any

    def _setup_logdir(self) -> None:
        # RLlib would leave an empty folder in ~/ray_results for every trial.
        self._logdir = os.getcwd()

    def setup(self, config: Any) -> None:
        # APPO's own setup starts a learner thread, whose death RLlib can wait on for ever.
        Algorithm.setup(self, config)
        self.spec: TrialSpec = config.env_config["job"]
        experiment, layout = self.spec.experiment, self.spec.layout
        self.learners = {name: self.make_learner(name) for name in layout.policies}
        self._settings = {name: experiment.settings_of(name) for name in layout.policies}
        self._kl_coeffs = {name: s.training.kl_coeff for name, s in self._settings.items()}
        normalizers = normalizers_for(experiment, layout, learning=False)
        self._moments = {name: normalizer.shared for name, normalizer in normalizers.items()}
        self._runner_group = RunnerGroup(self.spec, self.env_runner_group)
        self._scores = TrainingMetrics()
        self._unmasked: set[str] = set()
        self._device = self._verified_device()
        self._described_layout = layout_to_json(layout)
        self.env_runner.seed_global_streams()

    def step(self) -> dict[str, Any]:
        experiment, started = self.spec.experiment, clock.now()
        fragments = self._runner_group.gather(self.policy_weights())
        episode_stats = EpisodeStats()
        for fragment in fragments:
            episode_stats.add(fragment.episode_stats)
            for name, moments in fragment.moments.items():
                self._moments[name] += moments
        columns = join_by_policy([fragment.columns for fragment in fragments])
        sampled = clock.now()

        losses = {
            name: self._learn(name, each)
            for name, each in columns.items()
            if self._settings[name].trainable
        }
        learned = clock.now()

        self._scores.add(
            episode_stats, experiment.rllib.reporting.metrics_num_episodes_for_smoothing
        )
        result: dict[str, Any] = self._scores.counters()
        result |= self._means(self._scores.recent)
        for name in self.learners:
            result["policies"][name].update(losses.get(name, {}), rows=len(columns.get(name, ())))
        self._unmasked.update(*(fragment.unmasked for fragment in fragments))
        if self._unmasked:
            result["unapplied_masks"] = ", ".join(sorted(self._unmasked))
        if any(fragment.cuts_episodes for fragment in fragments):
            result["cut_episodes"] = True
        result["info"] = episode_stats.info_means()
        result["learner_device"] = self._device
        result["seconds"] = {
            "sampling": sampled - started,
            "learning": learned - sampled,
            "environment": episode_stats.env_seconds / len(fragments),
        }
        if logged := [entry for fragment in fragments for entry in fragment.rllib_metrics]:
            result["callbacks"] = self.callback_metrics(logged)
        if experiment.evaluation.every and (self.iteration + 1) % experiment.evaluation.every == 0:
            played = self._runner_group.with_retries(
                partial(
                    self.env_runner.evaluate, experiment.evaluation.episodes, self.policy_weights()
                )
            )
            if played:
                result["evaluation"] = self._means(played.episodes)
                result["evaluation"].update(episodes=len(played.episodes), info=played.info_means())
            else:
                result["cut_evaluation"] = True
        result["live_runners"] = self._runner_group.size
        if faults := self._runner_group.news():
            result.update(faults=len(faults), fault=faults[-1])
        return result

    def policy_weights(self) -> PolicyWeights:
        weights = {name: learner.weights() for name, learner in self.learners.items()}
        return PolicyWeights(weights, dict(self._moments))

    def snapshot(self) -> Snapshot:
        parts = {name: learner.export() for name, learner in self.learners.items()}
        for name, moments in self._moments.items():
            arrays = {key: np.asarray(value) for key, value in vars(moments).items()}
            parts.setdefault(name, {})["normalizer"] = arrays
        metadata = {
            "scores": self._scores.to_json(),
            "score": self._means(self._scores.recent)["score"],
            "kl_coeffs": dict(self._kl_coeffs),
            "layout": self._described_layout,
        }
        return Snapshot(self.spec.experiment.framework, self.iteration, metadata, parts)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """One from `init_from` may lack policies, and has no optimisers and no counters."""
        for name, parts in snapshot.policies.items():
            if name in self.learners:
                with explain_weight_mismatch(name):
                    self.learners[name].load(parts)
            if name in self._moments:
                self._moments[name] = RunningMeanStd.from_arrays(parts["normalizer"])
        if "scores" in snapshot.metadata:
            self._scores = TrainingMetrics.from_json(snapshot.metadata["scores"])
            self._kl_coeffs |= snapshot.metadata["kl_coeffs"]
        self._iteration = snapshot.iteration

    def cleanup(self) -> None:
        self._runner_group.close()
        Algorithm.cleanup(self)

    def _means(self, episodes: list[Episode]) -> dict[str, Any]:
        report = means(episodes, list(self.spec.layout.all_policies))
        learning = [name for name, settings in self._settings.items() if settings.trainable]
        returns = (report["policies"][name]["return_mean"] for name in learning)
        return report | {"score": sum(returns) if episodes else None}

    def _learn(self, name: str, columns: Columns) -> dict[str, float]:
        learner, training = self.learners[name], self._settings[name].training
        is_appo = self.spec.experiment.algorithm == "APPO"
        lr, entropy = (
            _at(s, self._scores.env_steps) for s in (training.lr, training.entropy_coeff)
        )
        learner.set_coefficients(lr, entropy, self._kl_coeffs[name])
        batch = batches.for_appo(columns, training.gamma) if is_appo else batches.for_ppo(columns)
        rng = self.spec.rng(MINIBATCHES, self.iteration, list(self.learners).index(name))
        minibatches = batch.minibatches(training, rng)
        before = learner.gradient_steps()
        with activity.doing(
            lambda: (
                f"learning policy {name}: gradient step {learner.gradient_steps() - before:,} "
                f"of {len(minibatches):,}"
            )
        ):
            stats = learner.fit(batch, minibatches)
        if not math.isfinite(stats["total_loss"]):
            raise TrialError(
                f"The loss of policy {name} is {stats['total_loss']} in iteration "
                f"{self.iteration + 1}. Lower training.lr, set training.grad_clip, or scale the "
                "rewards down."
            )
        self._scores.agent_steps_trained += len(columns)
        if is_appo and (self.iteration + 1) % training.target_network_update_freq == 0:
            learner.update_target(training.tau)
        stats |= {"lr": lr, "entropy_coeff": entropy, "gradient_steps": len(minibatches)}
        # RLlib's sampler gives TensorFlow's APPO no targets.
        if TARGETS in columns.rows and (spread := float(columns.rows[TARGETS].var())):
            stats["vf_explained_var"] = 1 - float(columns.rows[ADVANTAGES].var()) / spread
        if training.use_kl_loss:
            stats["kl_coeff"] = self._kl_coeffs[name]
            self._kl_coeffs[name] *= _kl_factor(stats["kl"], training.kl_target)
        else:
            del stats["kl"]
        return stats

    def _verified_device(self) -> str:
        devices = sorted({learner.device() for learner in self.learners.values()})
        if self.spec.plan.gpus and "cpu" in devices:
            raise TrialError(
                "A GPU was planned, but the learner's weights are on the CPU. "
                "The trial is stopped rather than left to train slowly."
            )
        return ",".join(devices)

    def make_learner(self, policy: str) -> PolicyLearner:
        raise NotImplementedError

    def callback_metrics(self, logged: list[Any]) -> dict[str, Any]:
        """Reduce what the runners' `rllib_metrics` gave."""
        raise NotImplementedError


def _at(schedule: float | list[tuple[int, float]], step: int) -> float:
    if not isinstance(schedule, list):
        return schedule
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(step, steps, values))


def _kl_factor(kl: float, target: float) -> float:
    """RLlib's rule for the adaptive penalty."""
    if kl > 2 * target:
        return 1.5
    return 0.5 if kl < target / 2 else 1.0
