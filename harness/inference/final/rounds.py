"""Who plays in the final evaluation, for how long, and what its rounds have found.

One round picks each trial's checkpoint and way of acting, and ranks the trials. Another, on other
episodes, gives the figures: the best of several is in part the luckiest, and its score too high.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import seeding
from harness.config.score import sign_of
from harness.envs.layout import EnvLayout
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode
from harness.estimates import Estimate
from harness.inference.final.players import Player, Trial
from harness.inference.final.pool import Played, Pool, Round
from harness.inference.matches import as_episode_set
from harness.runs.final import Final
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary
from harness.runs.trial_directory import CheckpointInfo, of_latest_task

PICKING_EPISODES = 200
"""The most that `auto` plays."""
MAX_CHECKPOINTS, NEWEST_CHECKPOINTS = 8, 3
"""Of a trial's, so many are tried: the newest, and those with the best scores in training."""
MIN_UNBEATEN = 30
"""The episodes before two that have played alike count as equal, or greedy self-play as safe."""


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
        self.request, self.pool, self.run = request, pool, StoredRun.open(request.run)
        self._study, self._began = self.run.study(), time.monotonic()
        self.experiment = self._study.experiment
        self.metric = self.experiment.episode_score or "score"
        self._sign = sign_of(self.experiment.score_mode) if self.experiment.episode_score else 1
        self.outcome = Outcome()
        self.stored: dict[Trial, list[CheckpointInfo]] = {}
        """Each trial's checkpoints that may be the best, the likeliest first."""
        self.entries = {entry.id: entry for entry in self.run.summary.ranked()}
        self.pick_scores: dict[Trial, float | None] = {}
        self.pick_episodes = 0
        self.kept: dict[str, list[CheckpointInfo]] = {}

    def prepare(self) -> None:
        self._find_trials()
        if self.request.warms_up and self.stored:  # Else that would pass for an episode's cost.
            trial, (first, *_) = next(iter(self.stored.items()))
            self.pool.warm_up(Player(trial, first.path), self.request.deadline)
            self._began = time.monotonic()

    def finish(self) -> Outcome:
        failed: dict[str, dict[str, None]] = {}
        for player, cause in self.pool.failures.items():
            way = "'s greedy play" if player.is_greedy else ""
            failed.setdefault(cause, {})[player.name + way] = None
        for cause, names in failed.items():
            self.warn_of(names, cause)
        for cause, _ in self.pool.left_out.most_common(1):
            count = self.pool.left_out.total()
            self.outcome.warnings.append(
                f"The final evaluation leaves out {count} of its episodes, which failed. {cause}"
            )
        return self.outcome

    def _find_trials(self) -> None:
        found: dict[Trial, list[CheckpointInfo]] = {}
        for name, entry in self.entries.items():
            if valid := self.run.directory.trial(name).checkpoints()[0]:
                self.kept[name] = valid
                stored = self._likeliest_first(entry, of_latest_task(valid))
                experiment = self.run.trial_at(self._study, name).experiment
                stage = min(stored[0].curriculum_stage, experiment.stage_count - 1)
                found[Trial(name, experiment, stage, self.request.layouts.get(name))] = stored
        unknown = {t.networks: (t, stored[0].path) for t, stored in found.items() if not t.layout}
        layouts = dict(zip(unknown, self.pool.probe(list(unknown.values())), strict=True))
        for trial, stored in found.items():
            if isinstance(layout := trial.layout or layouts[trial.networks], str):
                self.warn_of([trial.id], layout)
            else:
                self.stored[replace(trial, layout=layout)] = stored

    def _likeliest_first(
        self, entry: TrialSummary, stored: list[CheckpointInfo]
    ) -> list[CheckpointInfo]:
        """The best in training is first, and is the only one if episodes cannot be the judge."""
        named = [
            each for each in stored if each.path == self.run.path / (entry.best_checkpoint or "")
        ]
        if self.request.keeps_picks or (entry.score_metric and not self.experiment.episode_score):
            return named or stored[-1:]
        by_score = sorted(stored, key=lambda each: (each.score, each.iteration), reverse=True)
        newest = stored[::-1][:NEWEST_CHECKPOINTS]
        return list(dict.fromkeys([*named, *newest, *by_score]))[:MAX_CHECKPOINTS]

    def earlier_pick(self, trial: Trial) -> Player:
        final = self.entries[trial.id].final
        assert final
        self.pick_scores[trial], self.pick_episodes = final.pick_score, final.pick_episodes
        return Player(trial, self.stored[trial][0].path, not final.explore)

    def plan(self, number: int, title: str, most: int, share: float) -> Round:
        """It ends when that share of the time has passed. Each number has episodes of its own."""
        request, rng = self.request, seeding.generator(0, seeding.Stream.FINAL_EVALUATION, number)
        seeds = seeding.draw_seeds(rng, request.episodes or most)
        deadline = self._began + share * (request.deadline - self._began)
        if request.episodes:
            return Round(title, seeds, math.inf, request.episodes)
        return Round(title, seeds, deadline, request.least)

    def lead(self, player: Player, other: Player, played: Played) -> Estimate | None:
        ours, theirs = (self.episode_set(each, played[each]) for each in (player, other))
        lead = ours.minus(theirs, self.metric)
        return lead and lead._replace(mean=self._sign * lead.mean)

    def note_pick_scores(self, picks: Sequence[Player], played: Played) -> None:
        for pick in filter(played.get, picks):
            score = self.episode_set(pick, played[pick]).estimate(self.metric)
            self.pick_scores[pick.trial] = score.mean if score else None
            self.pick_episodes = len(played[pick])

    def episode_set(self, player: Player, episodes: list[Episode]) -> EpisodeSet:
        if player.opponents:
            return as_episode_set(episodes)
        assert player.trial.layout
        found = EpisodeSet.of(episodes, player.trial.experiment, player.trial.layout.all_policies)
        return replace(found, stepwise_infos=frozenset(self.pool.stepwise_infos))

    def warn_of(self, names: Collection[str], cause: str) -> None:
        self.outcome.warnings.append(f"The final evaluation failed for {', '.join(names)}. {cause}")
