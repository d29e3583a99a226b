"""Picks each trial's checkpoint and way of acting: by common episodes, or in self-play by games."""

import math
from collections.abc import Sequence

from harness.estimates import Estimate
from harness.inference.final.pool import Played, Player, Trial
from harness.inference.final.rounds import Rounds
from harness.runs.trial_directory import CheckpointInfo

PICKING_EPISODES = 200
"""The most that `auto` plays."""
PICKING_LEVEL, HEAD_TO_HEAD_LEVEL = 0.8, 0.99
"""An older checkpoint is taken if the interval of this level for its lead is above 0."""
MIN_FOR_GREEDY, MIN_TO_DROP = 3, 5
"""The episodes before greedy play can be chosen, or a candidate dropped."""
MIN_UNBEATEN = 30
"""The episodes before two that have played alike count as equal, or greedy self-play as safe."""
MAX_RIVALS = 8
"""In self-play, the most trials that every trial plays."""


def pick(rounds: Rounds) -> list[Player]:
    is_self_play, keeps_picks = rounds.experiment.self_play, rounds.request.keeps_picks
    if keeps_picks:
        picks = list(map(rounds.earlier_pick, rounds.stored))
    elif is_self_play:
        picks = _greedy_where_safe(rounds, _newest_unless_beaten(rounds))
    else:
        picks = _by_score(rounds)
    if is_self_play:
        picks = _with_opponents(picks)
        if len(picks) > 1 and not (keeps_picks or rounds.experiment.score):
            plan = rounds.plan(0, "ranking the trials", PICKING_EPISODES, 0.7)
            rounds.note_pick_scores(picks, rounds.pool.play(plan, picks))
    return picks


def _by_score(rounds: Rounds) -> list[Player]:
    candidates, failures = [_candidates(rounds, t) for t in rounds.stored], rounds.pool.failures
    ranks = {player: rank for own in candidates for rank, player in enumerate(own)}
    if len(ranks) < 2:
        return list(ranks)
    joined: set[Player] = set()

    def goes_on(played: Played) -> list[Player]:
        if not joined:  # Where time was short, all trials get as many candidates as each other.
            late = (rank for p, rank in ranks.items() if p not in played and p not in failures)
            first_late = min(late, default=math.inf)
            joined.update(each for each in played if ranks[each] < first_late)
        alive = ([p for p in own if p in joined] for own in candidates)
        left = [player for own in alive for player in _not_beaten(rounds, own, played)]
        return left if len(left) > 1 else []

    plan = rounds.plan(0, "choosing", PICKING_EPISODES, 0.6 if len(candidates) > 1 else 0.45)
    # Where some episodes are played whatever the time, they try both ways of acting.
    first = {own[0].checkpoint for own in candidates} if plan.least else ()
    optional = {p for p, rank in ranks.items() if rank and p.checkpoint not in first}
    played = rounds.pool.play(plan, sorted(ranks, key=ranks.__getitem__), optional, goes_on)
    played = {player: episodes for player, episodes in played.items() if player in joined}
    sound = ([p for p in own if p not in failures] for own in candidates)
    picks = [_best(rounds, own, played) for own in sound if own]
    rounds.note_pick_scores(picks, played)
    is_open = any(len(_not_beaten(rounds, own, played)) > 1 for own in candidates)
    is_few = rounds.pick_episodes < min(MIN_TO_DROP, len(plan.seeds))
    rounds.outcome.is_undecided |= is_few and (is_open or len(joined) < len(ranks))
    return picks


def _candidates(rounds: Rounds, trial: Trial) -> list[Player]:
    """In the order in which they join, while time allows."""
    stored = rounds.stored[trial]
    ways = (False, True) if trial.chooses_way else (not trial.experiment.evaluation.explore,)
    first = 1 if rounds.request.least else 2
    groups = stored[:first], stored[first:2], stored[2:]
    return [Player(trial, each, way) for group in groups for way in ways for each in group]


def _not_beaten(rounds: Rounds, candidates: Sequence[Player], played: Played) -> list[Player]:
    """Without those that are clearly behind, or have played just as the best has."""
    left = [each for each in candidates if each in played]
    if len(left) < 2 or len(played[left[0]]) < MIN_TO_DROP:
        return left
    best = _best(rounds, left, played)

    def is_beaten(player: Player) -> bool:
        lead, is_proof = rounds.lead(best, player, played), len(played[best]) >= MIN_UNBEATEN
        return bool(lead and lead.mean >= lead.margin() and (lead.mean or is_proof))

    return [each for each in left if each == best or not is_beaten(each)]


def _best(rounds: Rounds, candidates: Sequence[Player], played: Played) -> Player:
    """The newest, unless another clearly leads it. With no episodes, the best in training."""
    by_checkpoint: dict[CheckpointInfo, Player] = {}
    for each in filter(played.get, candidates):
        if played[each].estimate(rounds.metric):
            sampling = by_checkpoint.setdefault(each.checkpoint, each)
            if each != sampling and _is_no_worse(rounds, each, sampling, played):
                by_checkpoint[each.checkpoint] = each
    if not by_checkpoint:
        return candidates[0]
    *others, newest = sorted(by_checkpoint.values(), key=lambda each: each.checkpoint.iteration)
    gains = {newest: 0.0}
    for each in others:
        if lead := rounds.lead(each, newest, played):
            # One episode has no interval, so its lead counts only for the best in training.
            is_backed = lead.size < 2 and each.checkpoint == candidates[0].checkpoint
            if lead.mean > (0 if is_backed else lead.margin(PICKING_LEVEL)):
                gains[each] = lead.mean
    return max(gains, key=gains.__getitem__)


def _is_no_worse(rounds: Rounds, greedy: Player, sampling: Player, played: Played) -> bool:
    """Among several agents a tie says nothing: in a zero-sum game, any play scores the same."""
    agents = sum(len(each.agents) for each in greedy.trial.layout.policies.values())
    lead = rounds.lead(greedy, sampling, played)
    if not lead or lead.size < MIN_FOR_GREEDY:
        return False
    return lead.mean > 0 or (lead.mean == 0 and agents == 1)


def _newest_unless_beaten(rounds: Rounds) -> list[Player]:
    picks, challengers = {}, []
    for trial, stored in rounds.stored.items():
        *older, newest = sorted(stored, key=lambda each: each.iteration)
        picks[trial] = Player(trial, newest, trial.experiment.evaluation.explore is False)
        # Both sample here, as two greedy players would repeat one game.
        challengers += [Player(trial, each, rivals=(Player(trial, newest),)) for each in older]

    def leads(played: Played) -> dict[Player, Estimate]:
        return {p: lead for p, games in played.items() if (lead := games.estimate("score"))}

    def goes_on(played: Played) -> list[Player]:
        return [player for player, lead in leads(played).items() if lead.verdict() != "worse"]

    plan = rounds.plan(2, "playing older checkpoints", PICKING_EPISODES, 0.25)
    played = rounds.pool.play(plan, challengers, challengers, goes_on)
    for player, lead in sorted(leads(played).items(), key=lambda pair: pair[1].mean):
        if lead.verdict(level=HEAD_TO_HEAD_LEVEL) == "better":
            picks[player.trial] = picks[player.trial]._replace(checkpoint=player.checkpoint)
    return list(picks.values())


def _greedy_where_safe(rounds: Rounds, picks: Sequence[Player]) -> list[Player]:
    """Greedy play is kept only if it never loses, as an opponent could repeat a winning game."""
    pairs = {
        p: [p._replace(is_greedy=way, rivals=(p,), meets_fixed=True) for way in (True, False)]
        for p in picks
        if p.trial.chooses_way
    }

    def unbeaten(played: Played) -> list[Player]:
        whole = (pair for pair in pairs.values() if all(map(played.get, pair)))
        return [p for pair in whole if not played[pair[0]].info_means["loss_rate"] for p in pair]

    plan = rounds.plan(3, "trying greedy play", PICKING_EPISODES, 0.45)
    played = rounds.pool.play(plan, [p for pair in pairs.values() for p in pair], (), unbeaten)
    safe, least = unbeaten(played), min(MIN_UNBEATEN, len(plan.seeds))

    def is_kept(greedy: Player, sampling: Player) -> bool:
        lead = rounds.lead(greedy, sampling, played) if greedy in safe else None
        return bool(lead and lead.size >= least and lead.mean >= 0)

    return [p._replace(is_greedy=True) if p in pairs and is_kept(*pairs[p]) else p for p in picks]


def _with_opponents(picks: Sequence[Player]) -> list[Player]:
    """The trials meet each other too, as all may beat the fixed opponents."""
    alike: dict[str, list[Player]] = {}
    for each in sorted(picks, key=lambda each: each.trial.id):
        alike.setdefault(each.trial.task, []).append(each)
    rivals = {
        task: tuple(own[:: math.ceil(len(own) / MAX_RIVALS)] if own[1:] else ())
        for task, own in alike.items()
    }
    return [each._replace(rivals=rivals[each.trial.task], meets_fixed=True) for each in picks]
