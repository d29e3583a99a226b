"""Who plays in the final evaluation, and what follows from it.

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
from harness.envs.spec import EnvLayout
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode
from harness.estimates import Estimate
from harness.inference.baselines import compared, figures_of
from harness.inference.final.players import Player, Trial
from harness.inference.final.pool import Played, Pool, Round
from harness.inference.matches import LOSS_RATE, as_episode_set
from harness.runs.final import Final
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary
from harness.runs.trial_directory import CheckpointInfo, of_latest_task

PICKING_EPISODES, SCORING_EPISODES = 200, 400
"""The most that `auto` plays."""
MAX_CHECKPOINTS, NEWEST_CHECKPOINTS = 8, 3
"""Of a trial's, so many are tried: the newest, and those with the best scores in training."""
PICKING_LEVEL, HEAD_TO_HEAD_LEVEL = 0.8, 0.99
"""A challenger is taken if the interval of this level for its lead is above 0."""
MIN_FOR_GREEDY, MIN_TO_DROP, MIN_UNBEATEN = 3, 5, 30
"""The episodes before greedy play is chosen, a candidate dropped, or greedy self-play safe."""
MAX_RIVALS = 8
"""In self-play, the most trials that every trial plays."""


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
    layouts: dict[str, EnvLayout] = field(default_factory=dict)
    """Of the trials for which they are known."""
    warms_up: bool = True
    """Whether the networks may need a framework."""
    keeps_picks: bool = False
    """Whether to play only the scoring round again, for baselines that have been added."""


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
        self._request, self._pool, self._run = request, pool, StoredRun.open(request.run)
        self._study, self._began = self._run.study(), time.monotonic()
        self._experiment = self._study.experiment
        self._metric = self._experiment.episode_score or "score"
        self._sign = sign_of(self._experiment.score_mode) if self._experiment.episode_score else 1
        self._outcome = Outcome()
        self._stored: dict[Trial, list[CheckpointInfo]] = {}
        """Each trial's checkpoints that may be the best, the likeliest first."""
        self._entries = {entry.id: entry for entry in self._run.summary.ranked()}
        self._pick_scores: dict[Trial, float | None] = {}
        self._pick_episodes = 0
        self._kept: dict[str, list[CheckpointInfo]] = {}

    def play(self) -> Outcome:
        self._find_trials()
        if self._request.warms_up and self._stored:  # Else that would pass for an episode's cost.
            trial, (first, *_) = next(iter(self._stored.items()))
            self._pool.warm_up(Player(trial, first.path), self._request.deadline)
            self._began = time.monotonic()
        if self._request.keeps_picks:
            picks = list(map(self._earlier_pick, self._stored))
        else:
            picks = self._pick_by_games() if self._experiment.self_play else self._pick()
        self._score(self._with_opponents(picks))
        failed: dict[str, dict[str, None]] = {}
        for player, cause in self._pool.failures.items():
            way = "'s greedy play" if player.is_greedy else ""
            failed.setdefault(cause, {})[player.name + way] = None
        for cause, names in failed.items():
            self._warn_of(names, cause)
        for cause, _ in self._pool.left_out.most_common(1):
            count = self._pool.left_out.total()
            self._outcome.warnings.append(
                f"The final evaluation leaves out {count} of its episodes, which failed. {cause}"
            )
        return self._outcome

    def _find_trials(self) -> None:
        found: dict[Trial, list[CheckpointInfo]] = {}
        for name, entry in self._entries.items():
            if valid := self._run.directory.trial(name).checkpoints()[0]:
                self._kept[name] = valid
                stored = self._likeliest_first(entry, of_latest_task(valid))
                experiment = self._run.trial_at(self._study, name).experiment
                stage = min(stored[0].curriculum_stage, experiment.stage_count - 1)
                found[Trial(name, experiment, stage, self._request.layouts.get(name))] = stored
        unknown = {t.networks: (t, stored[0].path) for t, stored in found.items() if not t.layout}
        layouts = dict(zip(unknown, self._pool.probe(list(unknown.values())), strict=True))
        for trial, stored in found.items():
            if isinstance(layout := trial.layout or layouts[trial.networks], str):
                self._warn_of([trial.id], layout)
            else:
                self._stored[replace(trial, layout=layout)] = stored

    def _likeliest_first(
        self, entry: TrialSummary, stored: list[CheckpointInfo]
    ) -> list[CheckpointInfo]:
        """The best in training is first, and is the only one if episodes cannot be the judge."""
        named = [
            each for each in stored if each.path == self._run.path / (entry.best_checkpoint or "")
        ]
        if self._request.keeps_picks or (entry.score_metric and not self._experiment.episode_score):
            return named or stored[-1:]
        by_score = sorted(stored, key=lambda each: (each.score, each.iteration), reverse=True)
        newest = stored[::-1][:NEWEST_CHECKPOINTS]
        return list(dict.fromkeys([*named, *newest, *by_score]))[:MAX_CHECKPOINTS]

    def _earlier_pick(self, trial: Trial) -> Player:
        final = self._entries[trial.id].final
        assert final
        self._pick_scores[trial], self._pick_episodes = final.pick_score, final.pick_episodes
        return Player(trial, self._stored[trial][0].path, not final.explore)

    def _round(self, number: int, title: str, most: int, share: float) -> Round:
        """It ends when that share of the time has passed. Each number has episodes of its own."""
        request, rng = self._request, seeding.generator(0, seeding.Stream.FINAL_EVALUATION, number)
        seeds = seeding.draw_seeds(rng, request.episodes or most)
        deadline = self._began + share * (request.deadline - self._began)
        if request.episodes:
            return Round(title, seeds, math.inf, request.episodes)
        return Round(title, seeds, deadline, request.least)

    def _pick(self) -> list[Player]:
        candidates = {trial: self._candidates(trial) for trial in self._stored}
        if sum(map(len, candidates.values())) < 2:
            return [each[0] for each in candidates.values()]

        ranks = {player: rank for own in candidates.values() for rank, player in enumerate(own)}
        joined: set[Player] = set()

        def goes_on(played: Played) -> list[Player]:
            if not joined:  # Where time was short, all trials get as many candidates as each other.
                late = (
                    rank
                    for p, rank in ranks.items()
                    if p not in played and p not in self._pool.failures
                )
                first_late = min(late, default=math.inf)
                joined.update(each for each in played if ranks[each] < first_late)
            alive = ([p for p in own if p in joined] for own in candidates.values())
            left = [player for own in alive for player in self._not_beaten(own, played)]
            return left if len(left) > 1 else []

        plan = self._round(0, "choosing", PICKING_EPISODES, 0.6 if len(candidates) > 1 else 0.45)
        # Where some episodes are played whatever the time, they try both ways of acting.
        first = {own[0].checkpoint for own in candidates.values()} if plan.least else ()
        optional = {p for p, rank in ranks.items() if rank and p.checkpoint not in first}
        played = self._pool.play(plan, sorted(ranks, key=ranks.__getitem__), optional, goes_on)
        played = {player: episodes for player, episodes in played.items() if player in joined}
        sound = ([p for p in own if p not in self._pool.failures] for own in candidates.values())
        picks = [self._best(own, played) for own in sound if own]
        self._note_pick_scores(picks, played)
        is_open = any(len(self._not_beaten(own, played)) > 1 for own in candidates.values())
        is_few = self._pick_episodes < min(MIN_TO_DROP, len(plan.seeds))
        self._outcome.is_undecided |= is_few and (is_open or len(joined) < len(ranks))
        return picks

    def _candidates(self, trial: Trial) -> list[Player]:
        """In the order in which they join, while time allows."""
        explore = trial.experiment.evaluation.explore
        ways = (False, True) if explore == "auto" else (not explore,)
        paths = [each.path for each in self._stored[trial]]
        pairs = [(path, way) for way in ways for path in paths[:2]]
        if self._request.least:
            pairs.sort(key=lambda pair: pair[0] != paths[0])
        pairs += [(path, way) for way in ways for path in paths[2:]]
        return [Player(trial, path, is_greedy) for path, is_greedy in pairs]

    def _lead(self, player: Player, other: Player, played: Played) -> Estimate | None:
        ours, theirs = (self._set(each, played[each]) for each in (player, other))
        lead = ours.minus(theirs, self._metric)
        return lead and lead._replace(mean=self._sign * lead.mean)

    def _not_beaten(self, candidates: Sequence[Player], played: Played) -> list[Player]:
        """Without those that are clearly behind, or have played just as the best has."""
        left = [each for each in candidates if each in played]
        if len(left) < 2 or len(played[left[0]]) < MIN_TO_DROP:
            return left
        best = self._best(left, played)
        leads = {each: self._lead(best, each, played) for each in left if each != best}
        is_proof = len(played[best]) >= MIN_UNBEATEN
        beaten = {
            each
            for each, lead in leads.items()
            if lead and lead.mean >= lead.margin() and (lead.mean or is_proof)
        }
        return [each for each in left if each not in beaten]

    def _best(self, candidates: Sequence[Player], played: Played) -> Player:
        """The newest, unless another leads it by more than noise. With no episodes, training's."""
        in_training = candidates[0].checkpoint
        by_checkpoint: dict[Path, Player] = {}
        for each in filter(played.get, candidates):
            if self._set(each, played[each]).estimate(self._metric):
                sampling = by_checkpoint.setdefault(each.checkpoint, each)
                if each != sampling and self._is_no_worse(each, sampling, played):
                    by_checkpoint[each.checkpoint] = each
        if not by_checkpoint:
            return candidates[0]
        iterations = {each.path: each.iteration for each in self._stored[candidates[0].trial]}
        *others, newest = sorted(by_checkpoint.values(), key=lambda p: iterations[p.checkpoint])
        gains = {newest: 0.0}
        for each in others:
            if lead := self._lead(each, newest, played):
                # One episode has no interval, but it can agree with training.
                is_backed = lead.size < 2 and each.checkpoint == in_training
                if lead.mean > (0 if is_backed else lead.margin(PICKING_LEVEL)):
                    gains[each] = lead.mean
        return max(gains, key=gains.__getitem__)

    def _is_no_worse(self, greedy: Player, sampling: Player, played: Played) -> bool:
        """Among several agents a tie says nothing: in a zero-sum game, any play scores the same."""
        assert greedy.trial.layout
        agents = sum(len(each.agents) for each in greedy.trial.layout.policies.values())
        lead = self._lead(greedy, sampling, played)
        if not lead or lead.size < MIN_FOR_GREEDY:
            return False
        return lead.mean > 0 or (lead.mean == 0 and agents == 1)

    def _note_pick_scores(self, picks: Sequence[Player], played: Played) -> None:
        for pick in filter(played.get, picks):
            score = self._set(pick, played[pick]).estimate(self._metric)
            self._pick_scores[pick.trial] = score.mean if score else None
            self._pick_episodes = len(played[pick])

    def _pick_by_games(self) -> list[Player]:
        picks = self._greedy_where_safe(self._newest_unless_beaten())
        if len(picks) > 1 and not self._experiment.score:
            players = self._with_opponents(picks)
            plan = self._round(0, "ranking the trials", PICKING_EPISODES, 0.7)
            self._note_pick_scores(players, self._pool.play(plan, players))
        return picks

    def _newest_unless_beaten(self) -> list[Player]:
        picks, challengers = {}, []
        for trial, stored in self._stored.items():
            *older, newest = sorted(stored, key=lambda each: each.iteration)
            pick = picks[trial] = Player(
                trial, newest.path, trial.experiment.evaluation.explore is False
            )
            # Two greedy players would repeat one game.
            challengers += [
                Player(trial, e.path, opponents=(pick._replace(is_greedy=False),)) for e in older
            ]

        def leads(played: Played) -> dict[Player, Estimate]:
            found = {p: self._set(p, episodes).estimate("score") for p, episodes in played.items()}
            return {player: lead for player, lead in found.items() if lead}

        plan = self._round(2, "playing older checkpoints", PICKING_EPISODES, 0.25)
        played = self._pool.play(
            plan,
            challengers,
            challengers,
            lambda so_far: [p for p, e in leads(so_far).items() if e.verdict() != "worse"],
        )
        for player, lead in sorted(leads(played).items(), key=lambda pair: pair[1].mean):
            if lead.verdict(level=HEAD_TO_HEAD_LEVEL) == "better":
                picks[player.trial] = picks[player.trial]._replace(checkpoint=player.checkpoint)
        return list(picks.values())

    def _greedy_where_safe(self, picks: Sequence[Player]) -> list[Player]:
        """Whoever has beaten a greedy player once can repeat those moves. So it must never lose."""
        fixed = self._fixed_opponents()
        pairs = {
            pick: [pick._replace(is_greedy=way, opponents=(pick, *fixed)) for way in (True, False)]
            for pick in picks
            if pick.trial.experiment.evaluation.explore == "auto"
        }

        def unbeaten(played: Played) -> list[Player]:
            return [
                each
                for pair in pairs.values()
                if all(map(played.get, pair))
                if not self._set(pair[0], played[pair[0]]).info_means[LOSS_RATE]
                for each in pair
            ]

        plan = self._round(3, "trying greedy play", PICKING_EPISODES, 0.45)
        played = self._pool.play(plan, [p for pair in pairs.values() for p in pair], (), unbeaten)
        safe, least = unbeaten(played), min(MIN_UNBEATEN, len(plan.seeds))

        def is_kept(greedy: Player, sampling: Player) -> bool:
            lead = self._lead(greedy, sampling, played) if greedy in safe else None
            return bool(lead and lead.size >= least and lead.mean >= 0)

        return [
            p._replace(is_greedy=True) if p in pairs and is_kept(*pairs[p]) else p for p in picks
        ]

    def _fixed_opponents(self) -> list[str]:
        return (
            list(self._experiment.self_play.fixed_opponents) if self._experiment.self_play else []
        )

    def _with_opponents(self, picks: Sequence[Player]) -> list[Player]:
        """In self-play the trials meet each other too, as all may beat the fixed opponents."""
        if not (fixed := self._fixed_opponents()):
            return list(picks)
        alike: dict[str, list[Player]] = {}
        for pick in sorted(picks, key=lambda each: each.trial.id):
            alike.setdefault(pick.trial.task, []).append(pick)
        rivals = {
            task: each[:: math.ceil(len(each) / MAX_RIVALS)] if each[1:] else []
            for task, each in alike.items()
        }
        return [each._replace(opponents=(*fixed, *rivals[each.trial.task])) for each in picks]

    def _score(self, picks: Sequence[Player]) -> None:
        hosts = {pick.trial.task: pick for pick in reversed(picks)}
        baselines = {
            task: [
                pick._replace(baseline=name, is_greedy=False) for name in self._experiment.baselines
            ]
            for task, pick in hosts.items()
        }
        plan = replace(self._round(1, "scoring", SCORING_EPISODES, 1.0), after=self._pick_episodes)
        others = [player for each in baselines.values() for player in each]

        def goes_on(so_far: Played) -> Collection[Player]:
            return () if any(map(self._must_sample, picks)) else so_far

        played = self._pool.play(plan, [*picks, *others], () if plan.least else others, goes_on)
        if stuck := list(filter(self._must_sample, picks)):
            self._pick_scores |= dict.fromkeys(each.trial for each in stuck)
            return self._score([p._replace(is_greedy=False) if p in stuck else p for p in picks])
        for each in (p for p in others if p not in played and p not in self._pool.failures):
            self._outcome.late.add(each.name)
        sets = {player: self._set(player, each) for player, each in played.items() if each}
        is_measured = any(sets[each].estimate(self._metric) for each in picks if each in sets)
        metric = self._metric if is_measured else "score"
        is_named = is_measured and self._experiment.episode_score
        for pick in picks if self._pick_episodes else filter(sets.__contains__, picks):
            self._outcome.checkpoints[pick.trial.id] = pick.checkpoint
            self._outcome.changes |= self._changes_to_checkpoints(pick)
        for pick in filter(sets.__contains__, picks):
            trial = pick.trial
            self._outcome.finals[trial.id] = Final(
                **vars(figures_of(sets[pick], metric)),
                iteration=next(
                    e.iteration for e in self._stored[trial] if e.path == pick.checkpoint
                ),
                explore=not pick.is_greedy,
                metric=self._experiment.score_metric if is_named else None,
                mode=self._experiment.score_mode if is_named else "max",
                is_score=bool(is_named or not self._experiment.score),
                blocks=sets[pick].block_means(metric),
                pick_score=self._pick_scores.get(trial),
                pick_episodes=self._pick_episodes,
                baselines={
                    each.baseline or "": compared(sets[pick], sets[each], metric, self._experiment)
                    for each in baselines[trial.task]
                    if each in sets
                },
            )
        if any(len(each) < len(plan.seeds) for each in played.values()):
            self._outcome.is_undecided |= not self._tells_apart(
                {p.trial.id: sets[p] for p in picks if p in sets}
            )

    def _must_sample(self, pick: Player) -> bool:
        is_free = pick.trial.experiment.evaluation.explore == "auto"
        return is_free and pick.is_greedy and pick in self._pool.failures

    def _changes_to_checkpoints(self, pick: Player) -> dict[Path, dict[str, Any]]:
        """The other checkpoints follow `evaluation.explore`, which a resume may have changed."""
        experiment, layout = pick.trial.experiment, pick.trial.layout
        assert layout
        usual, kept = experiment.greedy(layout.policies), self._kept[pick.trial.id]
        changes: dict[Path, dict[str, Any]] = {
            each.path: {"greedy": usual, "picked": False}
            for each in of_latest_task(kept)
            if each.was_picked or list(each.greedy) != usual
        }
        learners = list(filter(experiment.learns, layout.policies))
        was_greedy = all(each.greedy and not each.was_picked for each in kept)
        text = (
            "The policy used to act greedily when deployed, and now samples its actions, as it is "
            "scored. `resume --set evaluation.explore=false` makes it greedy again."
        )
        if was_greedy and not pick.is_greedy and text not in self._outcome.warnings:
            self._outcome.warnings.append(text)
        own = {"greedy": learners if pick.is_greedy else [], "picked": True}
        return changes | {pick.checkpoint: own}

    def _tells_apart(self, sets: dict[str, EpisodeSet]) -> bool:
        """Whether the winner can be told from each baseline and from the next configuration."""
        for name, entry in self._entries.items():
            entry.final = self._outcome.finals.get(name)
        ranked = [entry for entry in self._run.summary.ranked() if entry.final]
        if not ranked or not (final := ranked[0].final) or final.episodes < 2:
            return False
        others = [entry for entry in ranked if entry.params != ranked[0].params] or ranked[1:]
        lead = sets[ranked[0].id].minus(sets[others[0].id], self._metric) if others else None
        differences = [lead, *(each.paired for each in final.baselines.values())]
        return not any(
            each and each.error and each.verdict() == "can't tell" for each in differences
        )

    def _set(self, player: Player, episodes: list[Episode]) -> EpisodeSet:
        if player.opponents:
            return as_episode_set(episodes)
        assert player.trial.layout
        found = EpisodeSet.of(episodes, player.trial.experiment, player.trial.layout.all_policies)
        return replace(found, stepwise_infos=frozenset(self._pool.stepwise_infos))

    def _warn_of(self, names: Collection[str], cause: str) -> None:
        self._outcome.warnings.append(
            f"The final evaluation failed for {', '.join(names)}. {cause}"
        )
