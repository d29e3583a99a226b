"""Who plays in the final evaluation, for how long, and what its rounds have found.

One round picks each trial's checkpoint and way of acting, and ranks the trials. Another, on other
episodes, gives the figures: the best of several is in part the luckiest, and its score too high.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import seeding
from harness.config.score import sign_of
from harness.envs.layout import EnvLayout
from harness.envs.schedule import evaluation_variant
from harness.envs.vector.episode_set import EpisodeSet
from harness.estimates import Estimate
from harness.inference.baselines import compared, figures_of
from harness.inference.final.pool import Played, Player, Pool, Round, Trial
from harness.runs.final import Final
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary
from harness.runs.trial_directory import CheckpointInfo, of_latest_task

SCORING_EPISODES = 400
"""The most that `auto` plays."""
MAX_CHECKPOINTS, NEWEST_CHECKPOINTS = 8, 3
"""Of a trial's, so many are tried: the newest, and those with the best scores in training."""
FAILED = "The final evaluation failed"
_NOW_SAMPLES = (
    "The policy used to act greedily when deployed, and now samples its actions, as it is scored. "
    "`resume --set evaluation.explore=false` makes it greedy again."
)


@dataclass(frozen=True)
class Request:
    run: Path
    workers: int
    deadline: float
    """On the monotonic clock, which all processes share."""
    least: int = 0
    """The episodes of each round that are played whatever the time."""
    episodes: int | None = None
    """Of each round, if the user gave a number. Then time is no limit."""
    patience: float = math.inf
    """The seconds without a step after which a worker counts as hung."""
    layouts: dict[str, EnvLayout] = field(default_factory=dict)
    """Of the trials for which they are known."""
    warms_up: bool = True
    """Whether the networks may need a framework."""
    keeps_picks: bool = False
    """Whether to play only the scoring round again, for baselines that have been added."""
    inputs: object = field(default=None, repr=False)
    """Sets up the run's files and secrets in the process that unpickles it."""


@dataclass
class Outcome:
    finals: dict[str, Final] = field(default_factory=dict)
    checkpoints: dict[str, Path] = field(default_factory=dict)
    changes: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """To the checkpoints' metadata."""
    late: set[str] = field(default_factory=set)
    """The baselines that were too slow to play."""
    warnings: list[str] = field(default_factory=list)
    is_undecided: bool = False
    """Whether the time ran out before two trials, checkpoints or a baseline could be told apart."""


class Rounds:
    def __init__(self, request: Request, pool: Pool) -> None:
        self.request, self.pool, self._run = request, pool, StoredRun.open(request.run)
        study, self._began = self._run.study(), time.monotonic()
        self.experiment, self.outcome = study.experiment, Outcome()
        self.metric = self.experiment.episode_score or "score"
        self._sign = sign_of(self.experiment.score_mode) if self.experiment.episode_score else 1
        self._entries = {entry.id: entry for entry in self._run.summary.ranked()}
        self._kept = {n: self._run.directory.trial(n).checkpoints()[0] for n in self._entries}
        self._pick_scores: dict[Trial, float | None] = {}
        self.pick_episodes = 0
        self.stored: dict[Trial, list[CheckpointInfo]] = {}
        """Each trial's checkpoints that may be the best, the likeliest first."""
        for name in filter(self._kept.get, self._entries):
            stored = self._likeliest_first(self._entries[name], of_latest_task(self._kept[name]))
            experiment = self._run.trial_at(study, name).experiment
            stage = min(stored[0].curriculum_stage, experiment.stage_count - 1)
            self.stored[Trial(name, experiment, evaluation_variant(experiment, stage))] = stored

    def prepare(self) -> None:
        known, trials = self.request.layouts, dict(self.stored)
        unknown = {t.networks: (t, own[0].path) for t, own in trials.items() if t.id not in known}
        probed = dict(zip(unknown, self.pool.probe(unknown.values()), strict=True))
        for trial in trials:
            if isinstance(layout := known.get(trial.id) or probed[trial.networks], str):
                self.outcome.warnings.append(f"{FAILED} for {trial.id}. {layout}")
                del self.stored[trial]
            else:
                trial.layout = layout
                self.pool.note_memory(layout.process_bytes)
        if self.request.warms_up and self.stored:  # Or tracing would count as an episode's time.
            trial, (first, *_) = next(iter(self.stored.items()))
            self.pool.warm_up(Player(trial, first), self.request.deadline)
        self._began = time.monotonic()

    def _likeliest_first(
        self, entry: TrialSummary, stored: list[CheckpointInfo]
    ) -> list[CheckpointInfo]:
        """The best in training is first. It is alone if episodes cannot measure the score."""
        named = [e for e in stored if e.path == self._run.path / (entry.best_checkpoint or "")]
        if self.request.keeps_picks or (entry.score_metric and not self.experiment.episode_score):
            return named or stored[-1:]
        by_score = sorted(stored, key=lambda each: (each.score, each.iteration), reverse=True)
        newest = stored[::-1][:NEWEST_CHECKPOINTS]
        return list(dict.fromkeys([*named, *newest, *by_score]))[:MAX_CHECKPOINTS]

    def earlier_pick(self, trial: Trial) -> Player:
        final = self._entries[trial.id].final
        assert final
        self._pick_scores[trial], self.pick_episodes = final.pick_score, final.pick_episodes
        return Player(trial, self.stored[trial][0], not final.explore)

    def plan(self, number: int, title: str, most: int, share: float) -> Round:
        """The round ends when that share of the time has passed. `number` decides its seeds."""
        request, rng = self.request, seeding.generator(0, seeding.Stream.FINAL_EVALUATION, number)
        seeds = seeding.draw_seeds(rng, request.episodes or most)
        deadline = self._began + share * (request.deadline - self._began)
        if request.episodes:
            return Round(title, seeds, math.inf, request.episodes)
        return Round(title, seeds, deadline, request.least)

    def lead(self, player: Player, other: Player, played: Played) -> Estimate | None:
        lead = played[player].minus(played[other], self.metric)
        return lead and lead._replace(mean=self._sign * lead.mean)

    def note_pick_scores(self, picks: Sequence[Player], played: Played) -> None:
        for pick in filter(played.get, picks):
            score = played[pick].estimate(self.metric)
            self._pick_scores[pick.trial] = score.mean if score else None
            self.pick_episodes = len(played[pick])

    def score(self, picks: Sequence[Player]) -> None:
        """Play the picks beside the baselines, on episodes that had no part in any choice."""
        experiment, outcome, failures = self.experiment, self.outcome, self.pool.failures
        baselines = {
            p.trial.task: {n: p._replace(baseline=n, is_greedy=False) for n in experiment.baselines}
            for p in reversed(picks)
        }
        others = [player for own in baselines.values() for player in own.values()]
        plan = self.plan(1, "scoring", SCORING_EPISODES, 1.0)._replace(after=self.pick_episodes)

        def stuck() -> list[Player]:
            return [p for p in picks if p.is_greedy and p.trial.chooses_way and p in failures]

        optional = () if plan.least else others
        played = self.pool.play(plan, [*picks, *others], optional, lambda p: () if stuck() else p)
        if failed := stuck():
            self._pick_scores |= dict.fromkeys(each.trial for each in failed)
            return self.score([p._replace(is_greedy=False) if p in failed else p for p in picks])
        outcome.late = {each.name for each in others if each not in played and each not in failures}
        scored = list(filter(played.get, picks))
        is_measured = any(played[each].estimate(self.metric) for each in scored)
        metric = self.metric if is_measured else "score"
        is_named = is_measured and experiment.episode_score
        for pick in picks if self.pick_episodes else scored:
            self._mark_checkpoints(pick)
        for pick in scored:
            outcome.finals[pick.trial.id] = Final(
                **vars(figures_of(played[pick], metric)),
                iteration=pick.checkpoint.iteration,
                explore=not pick.is_greedy,
                metric=experiment.score_metric if is_named else None,
                mode=experiment.score_mode if is_named else "max",
                is_score=bool(is_named or not experiment.score),
                blocks=played[pick].block_means(metric),
                pick_score=self._pick_scores.get(pick.trial),
                pick_episodes=self.pick_episodes,
                baselines={
                    name: compared(played[pick], played[each], metric, experiment)
                    for name, each in baselines[pick.trial.task].items()
                    if each in played
                },
            )
        if any(len(each) < len(plan.seeds) for each in played.values()):
            outcome.is_undecided |= not self._tells_apart({p.trial.id: played[p] for p in scored})

    def finish(self) -> Outcome:
        failed: dict[str, dict[str, None]] = {}
        for player, cause in self.pool.failures.items():
            way = "'s greedy play" if player.is_greedy else ""
            failed.setdefault(cause, {})[player.name + way] = None
        for cause, names in failed.items():
            self.outcome.warnings.append(f"{FAILED} for {', '.join(names)}. {cause}")
        for cause, _ in self.pool.left_out.most_common(1):
            count = self.pool.left_out.total()
            self.outcome.warnings.append(
                f"The final evaluation leaves out {count} of its episodes, which failed. {cause}"
            )
        return self.outcome

    def _mark_checkpoints(self, pick: Player) -> None:
        """The other checkpoints follow `evaluation.explore`, which a resume may have changed."""
        trial, outcome, kept = pick.trial, self.outcome, self._kept[pick.trial.id]
        usual = trial.experiment.greedy(trial.layout.policies)
        for each in of_latest_task(kept):
            if each.was_picked or list(each.greedy) != usual:
                outcome.changes[each.path] = {"greedy": usual, "picked": False}
        greedy = filter(trial.experiment.learns, trial.layout.policies) if pick.is_greedy else ()
        outcome.changes[pick.checkpoint.path] = {"greedy": list(greedy), "picked": True}
        outcome.checkpoints[trial.id] = pick.checkpoint.path
        was_greedy = all(each.greedy and not each.was_picked for each in kept)
        if was_greedy and not pick.is_greedy and _NOW_SAMPLES not in outcome.warnings:
            outcome.warnings.append(_NOW_SAMPLES)

    def _tells_apart(self, sets: dict[str, EpisodeSet]) -> bool:
        """Whether the winner can be told from each baseline and from the next configuration."""
        for name, entry in self._entries.items():
            entry.final = self.outcome.finals.get(name)
        ranked = [entry for entry in self._run.summary.ranked() if entry.final]
        if not ranked or not (final := ranked[0].final) or final.episodes < 2:
            return False
        others = [entry for entry in ranked if entry.params != ranked[0].params] or ranked[1:]
        lead = sets[ranked[0].id].minus(sets[others[0].id], self.metric) if others else None
        leads = [lead, *(each.paired for each in final.baselines.values())]
        return not any(each and each.error and each.verdict() == "can't tell" for each in leads)
