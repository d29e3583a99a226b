"""The training loop of PPO and APPO, for both frameworks and every sampler."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness import clock
from harness.config.score import episode_metric, info_key
from harness.envs.serialization import layout_to_json
from harness.envs.vector.env import MAX_EMPTY_STEPS, normalizers_for
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.normalizer import RunningMeanStd
from harness.errors import TrialError
from harness.learning.curriculum import CurriculumProgress
from harness.learning.learner import Learner
from harness.learning.metrics import Measured, TrainingMetrics
from harness.learning.notices import Notices
from harness.learning.score import ScoreKeeper
from harness.learning.thresholds import Confirmation, Threshold
from harness.learning.updater import Done, Updater
from harness.models import migrate
from harness.models.actor import explain_weight_mismatch
from harness.plan.trial import TrialSpec
from harness.runners.local import Runners
from harness.runners.worker import Evaluation, PolicyWeights, RolloutResult
from harness.runs.checkpoint import Snapshot
from harness.runs.result import Result
from harness.sampling.rollout import Rollout
from harness.seeding import Stream
from harness.selfplay.league import League
from harness.selfplay.opponents import FrozenWeights

MAX_EMPTY_ITERATIONS = 5
"""How many iterations in a row may give no trainable policy a row."""


class Trainer:
    def __init__(self, spec: TrialSpec, learners: Sequence[Learner], runners: Runners) -> None:
        self.spec, self.runners = spec, runners
        by_name = {name: learner for learner in learners for name in learner.names}
        self.learners = {name: by_name[name] for name in spec.layout.policies}
        self.iteration = 0
        """How many iterations are done."""
        self._updater = Updater(spec)
        normalizers = normalizers_for(spec.experiment, spec.layout, learning=False)
        self._observation_stats = {name: each.shared for name, each in normalizers.items()}
        self._attended = {name: each.lists for name, each in normalizers.items()}
        self._info_masks: set[tuple[bool, bool]] = set()
        """As in EpisodeStats, for the whole trial."""
        self._metrics, self._seconds = TrainingMetrics(), 0.0
        self._score = ScoreKeeper(spec.experiment.score)
        self.curriculum = CurriculumProgress(spec.experiment)
        self._confirmation = Confirmation(spec, self._play_fresh_episodes)
        self.league = spec.experiment.self_play and League(spec.experiment.self_play)
        self._empty_iterations, self._stepwise_infos = 0, set[str]()
        self.sampled = EpisodeStats()
        """In the latest iteration."""
        self._training = Measured(self._episode_set([]), {})
        self._evaluation: Measured | None = None
        """Of this iteration."""
        self._notices = Notices(spec)
        self._device = _verified_device(spec, self.learners)
        self._layout_json = layout_to_json(spec.layout)

    def step(self) -> Result:
        return self.judge(self.iterate())

    def iterate(self) -> Result:
        """One iteration: sample, compute advantages, update, and report."""
        experiment, started = self.spec.experiment, clock.now()
        if self.curriculum.advance():
            self._metrics.recent, self._metrics.newest = [], 0
            self._score.forget()
            self._updater.forget_lengths()

        steps = self._metrics.env_steps + experiment.batch_size
        is_final = experiment.stop.share_done(self.iteration + 1, steps, 0) >= 1
        sample = self.runners.sample(self.policy_weights(), is_final=is_final)
        for name, new_stats in sample.observation_stats.items():
            self._observation_stats[name] += new_stats
        sampled = clock.now()

        updates: dict[str, dict[str, float]] = {}
        for learner in dict.fromkeys(self.learners.values()):
            names = [name for name in learner.names if experiment.settings_of(name).trainable]
            if own := {name: sample.rollouts[name] for name in names if name in sample.rollouts}:
                updates |= self._update(learner, own, sample.episode_stats)
        updated = clock.now()
        self._count_if_empty(bool(updates))

        self.iteration += 1
        row, warnings = self._report(sample, updates), []
        if self.league:
            self.league.add(self.iteration, sample.episode_stats.episodes, self._frozen_weights)
            row |= {"score_sem": None, "score_age": None} | self.league.report()
            warnings += row.pop("warnings")
        warnings += self._notices.after(sample, {name: self.learners[name] for name in updates})
        if count := self._empty_iterations:
            warnings.append(f"The last {count} of the iterations gave no trainable policy a row.")
        self._evaluation = None
        if experiment.evaluation.every and self.iteration % experiment.evaluation.every == 0:
            row["evaluation"] = self._evaluate(warnings)
        self._seconds += clock.now() - started
        row["seconds"] = {
            "sampling": sampled - started,
            "learning": updated - sampled,
            "environment": sample.episode_stats.env_seconds / sample.parts,
            "runner": sample.seconds,
            "total": self._seconds,
        }
        row |= self.runners.drain_status()
        result = Result(**row | {"warnings": warnings + row["warnings"]})
        self._score.update(result, self._training, self._evaluation)
        return result

    def judge(self, result: Result) -> Result:
        """Add what the trial has reached. Callbacks may have added the metric that decides it."""
        experiment, started = self.spec.experiment, clock.now()
        self._score.update(result, self._training, self._evaluation)
        if (threshold := self.curriculum.threshold) and self._is_met(threshold, result):
            self.curriculum.is_passed = result.curriculum_stage_passed = True
        stop, own_return = experiment.stop, "return_mean" if self.league else "default_score"
        for rule, metric, goal, mode in (
            ("score", "score", stop.score, experiment.score_mode),
            ("return", own_return, stop.return_, "max"),
        ):
            if goal is None or result.stages_left or result.reached:
                continue
            if self._is_met(Threshold(f"stop.{rule}", metric, goal, mode), result):
                result.reached = {rule: goal}
        self._seconds += clock.now() - started
        return result

    @property
    def recent_episodes(self) -> list[Episode]:
        """Those that the reported returns are the mean of."""
        return self._metrics.recent

    @property
    def evaluation_episodes(self) -> list[Episode]:
        return list(self._evaluation.episodes.episodes) if self._evaluation else []

    def policy_weights(self) -> PolicyWeights:
        matchmaking = self.league.matchmaking() if self.league else None
        stage, episodes = self.curriculum.stage, self._metrics.episodes
        gammas = self._updater.gammas(self._done)
        return PolicyWeights(*self._frozen_weights(), stage, matchmaking, episodes, gammas)

    def snapshot(self) -> Snapshot:
        states = {
            name: learner.get_state(name) | self._updater.scalings[name].get_state()
            for name, learner in self.learners.items()
        }
        for name, stats in self._observation_stats.items():
            states.setdefault(name, {})["normalizer"] = stats.to_arrays()
        metadata = {
            "scores": self._metrics.to_json(),
            "score": self._episode_set(self._metrics.recent).means()["score"],
            "greedy": self.spec.experiment.greedy(self.spec.layout.policies),
            **self._updater.metadata(),
            "layout": self._layout_json | {"masks_in_infos": self._masks_in_infos()},
            "info_masks": sorted(self._info_masks),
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
        policies = dict(snapshot.policies)
        for name, state in snapshot.policies.items():
            if learner := self.learners.get(name):
                with explain_weight_mismatch(name):
                    policies[name] = migrate.converted(learner.network.spec, state)
                    learner.set_state(name, policies[name])
                self._updater.scalings[name].set_state(state)
            if name in self._observation_stats:
                stats = RunningMeanStd.from_arrays(state["normalizer"])
                self._observation_stats[name] = stats.shared_across(self._attended[name])
        self._info_masks = set(map(tuple, snapshot.metadata.get("info_masks", ())))
        if "scores" in snapshot.metadata:
            self._metrics = TrainingMetrics.from_json(snapshot.metadata["scores"])
        self._updater.load(snapshot.metadata)
        self._score.load(snapshot.metadata)
        if "curriculum" in snapshot.metadata:
            self.curriculum.load(snapshot.metadata["curriculum"])
        if self.league and "league" in snapshot.metadata:
            self.league.load(snapshot.iteration, snapshot.metadata["league"], policies)
        self.iteration, self._seconds = snapshot.iteration, snapshot.metadata.get("seconds", 0.0)

    def close(self) -> None:
        self.runners.close()

    def _count_masks(self, stats: EpisodeStats) -> None:
        layout, kinds = self.spec.layout, stats.info_masks
        given = [layout.policies[name] for name in stats.masks_seen & layout.policies.keys()]
        given = [p for p in given if p.masked is not False and not p.declares(layout.mask_key)]
        if any(policy.masked is None for policy in given):  # There were rows before the first mask.
            kinds = kinds | {(True, False), (False, False)}
        self._info_masks |= kinds

    def _masks_in_infos(self) -> dict[str, str]:
        return {
            step: "sometimes" if (is_first, False) in self._info_masks else "always"
            for step, is_first in (("first", True), ("later", False))
            if (is_first, True) in self._info_masks
        }

    def _frozen_weights(self) -> FrozenWeights:
        weights = {name: learner.get_weights(name) for name, learner in self.learners.items()}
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

    @property
    def _done(self) -> Done:
        return Done(self.iteration, self._metrics.env_steps, self._seconds)

    def _update(
        self, learner: Learner, rollouts: dict[str, Rollout], sampled: EpisodeStats
    ) -> dict[str, dict[str, float]]:
        stats = self._updater.update(learner, rollouts, sampled, self._done)
        self._metrics.agent_steps_trained += sum(map(len, rollouts.values()))
        return stats

    def _report(
        self, sample: RolloutResult, updates: dict[str, dict[str, float]]
    ) -> dict[str, Any]:
        experiment, stats, metrics = self.spec.experiment, sample.episode_stats, self._metrics
        metrics.add(stats, experiment.rllib.reporting.metrics_num_episodes_for_smoothing)
        self.sampled = stats
        self._count_masks(stats)
        self._stepwise_infos |= stats.infos.stepwise()
        self.curriculum.episodes += len(stats.episodes)
        outcomes = stats.infos.outcomes(
            experiment.scored_infos, len(stats.episodes), self._stepwise_infos
        )
        counts = {key: count for key, (_, count) in stats.infos.counted(outcomes).items()}
        self._training = Measured(self._episode_set(metrics.recent), counts, metrics.age)

        row: dict[str, Any] = metrics.counters() | {"iterations": self.iteration}
        row |= self._training.episodes.means()
        for name in self.learners:
            rows = len(sample.rollouts.get(name, ()))
            row["policies"][name].update(updates.get(name, {}), rows=rows)
        if metrics.recent:
            row["score_age"] = metrics.age or None
            if (span := self._score_span(row["episode_len_mean"], stats)) > 1:
                row["score_span"] = span
        if experiment.curriculum:
            row["curriculum_stage"] = self.curriculum.stage
            row["curriculum_stages"] = experiment.stage_count
        return row | {"info": stats.infos.means(outcomes), "learner_device": self._device}

    def _score_span(self, episode_length: float, stats: EpisodeStats) -> int:
        """How many iterations' weights had a part in the score. A step's info is of this one's."""
        spec, metric = self.spec, self.spec.experiment.score_metric or "score"
        if key := info_key(metric):
            own = stats.infos.sums.get(key)
            is_of_episodes = own and self._training.info_counts.get(key) == own.last_count
        else:
            is_of_episodes = episode_metric(metric) is not None
        if not is_of_episodes or metric.startswith("evaluation/") or self.league:
            return 1
        return math.ceil(episode_length * spec.copies / max(1, stats.env_steps))

    def _evaluate(self, warnings: list[str]) -> dict[str, Any] | None:
        request = Evaluation(self.spec.experiment.evaluation.episodes)
        if (played := self._play(request)) is None:
            warnings.append(
                f"Iteration {self.iteration} has no evaluation: the run was stopped before its "
                "episodes ended."
            )
            return None
        self._evaluation = Measured(played, played.info_counts)
        return played.means() | {"episodes": len(played), "info": played.info_means}

    def _is_met(self, threshold: Threshold, result: Result) -> bool:
        metric, value = threshold.metric, result.value(threshold.metric)
        if metric == "score":
            metric, value = result.score_metric or metric, value if result.has_new_score else None
        elif metric == "default_score":
            value = result.unnamed_score[0]
        is_of_returns = episode_metric(metric) and not info_key(metric) and not self.league
        if is_of_returns and self._metrics.age and not metric.startswith("evaluation/"):
            return False
        return self._confirmation.confirms(
            threshold._replace(metric=metric), result, value, self.sampled
        )

    def _play_fresh_episodes(
        self, count: int, after: int, as_evaluation: bool
    ) -> EpisodeSet | None:
        stream = Stream.CONFIRMATION, self.iteration, after
        return self._play(Evaluation(count, stream, after, as_in_training=not as_evaluation))

    def _play(self, request: Evaluation) -> EpisodeSet | None:
        episodes = self.runners.evaluate(request, self.policy_weights())
        return None if episodes is None else self._episode_set(episodes)

    def _episode_set(self, episodes: list[Episode]) -> EpisodeSet:
        found = EpisodeSet.of(episodes, self.spec.experiment, self.spec.layout.all_policies)
        return replace(found, stepwise_infos=frozenset(self._stepwise_infos))


def _verified_device(spec: TrialSpec, learners: dict[str, Learner]) -> str:
    devices = sorted(
        {each.device.name for name, each in learners.items() if spec.experiment.learns(name)}
    )
    if spec.plan.gpus and "cpu" in devices:
        raise TrialError(
            "A GPU was planned, but the learner's weights are on the CPU. "
            "The trial is stopped rather than left to train slowly."
        )
    return ",".join(devices)
