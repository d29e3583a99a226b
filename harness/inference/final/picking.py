"""Picks each trial's checkpoint and way of acting by their scores on common episodes."""

import math
from collections.abc import Sequence
from pathlib import Path

from harness.inference.final.players import Player, Trial
from harness.inference.final.pool import Played
from harness.inference.final.rounds import MIN_UNBEATEN, PICKING_EPISODES, Rounds

PICKING_LEVEL = 0.8
"""A challenger is taken if the interval of this level for its lead is above 0."""
MIN_FOR_GREEDY, MIN_TO_DROP = 3, 5
"""The episodes before greedy play can be chosen, or a candidate dropped."""


def pick(rounds: Rounds) -> list[Player]:
    candidates = {trial: _candidates(rounds, trial) for trial in rounds.stored}
    if sum(map(len, candidates.values())) < 2:
        return [each[0] for each in candidates.values()]

    ranks = {player: rank for own in candidates.values() for rank, player in enumerate(own)}
    joined: set[Player] = set()

    def goes_on(played: Played) -> list[Player]:
        if not joined:  # Where time was short, all trials get as many candidates as each other.
            late = (
                rank
                for p, rank in ranks.items()
                if p not in played and p not in rounds.pool.failures
            )
            first_late = min(late, default=math.inf)
            joined.update(each for each in played if ranks[each] < first_late)
        alive = ([p for p in own if p in joined] for own in candidates.values())
        left = [player for own in alive for player in _not_beaten(rounds, own, played)]
        return left if len(left) > 1 else []

    plan = rounds.plan(0, "choosing", PICKING_EPISODES, 0.6 if len(candidates) > 1 else 0.45)
    # Where some episodes are played whatever the time, they try both ways of acting.
    first = {own[0].checkpoint for own in candidates.values()} if plan.least else ()
    optional = {p for p, rank in ranks.items() if rank and p.checkpoint not in first}
    played = rounds.pool.play(plan, sorted(ranks, key=ranks.__getitem__), optional, goes_on)
    played = {player: episodes for player, episodes in played.items() if player in joined}
    sound = ([p for p in own if p not in rounds.pool.failures] for own in candidates.values())
    picks = [_best(rounds, own, played) for own in sound if own]
    rounds.note_pick_scores(picks, played)
    is_open = any(len(_not_beaten(rounds, own, played)) > 1 for own in candidates.values())
    is_few = rounds.pick_episodes < min(MIN_TO_DROP, len(plan.seeds))
    rounds.outcome.is_undecided |= is_few and (is_open or len(joined) < len(ranks))
    return picks


def _candidates(rounds: Rounds, trial: Trial) -> list[Player]:
    """In the order in which they join, while time allows."""
    explore = trial.experiment.evaluation.explore
    ways = (False, True) if explore == "auto" else (not explore,)
    paths = [each.path for each in rounds.stored[trial]]
    pairs = [(path, way) for way in ways for path in paths[:2]]
    if rounds.request.least:
        pairs.sort(key=lambda pair: pair[0] != paths[0])
    pairs += [(path, way) for way in ways for path in paths[2:]]
    return [Player(trial, path, is_greedy) for path, is_greedy in pairs]


def _not_beaten(rounds: Rounds, candidates: Sequence[Player], played: Played) -> list[Player]:
    """Without those that are clearly behind, or have played just as the best has."""
    left = [each for each in candidates if each in played]
    if len(left) < 2 or len(played[left[0]]) < MIN_TO_DROP:
        return left
    best = _best(rounds, left, played)
    leads = {each: rounds.lead(best, each, played) for each in left if each != best}
    is_proof = len(played[best]) >= MIN_UNBEATEN
    beaten = {
        each
        for each, lead in leads.items()
        if lead and lead.mean >= lead.margin() and (lead.mean or is_proof)
    }
    return [each for each in left if each not in beaten]


def _best(rounds: Rounds, candidates: Sequence[Player], played: Played) -> Player:
    """The newest, unless another leads it by more than noise. With no episodes, training's."""
    in_training = candidates[0].checkpoint
    by_checkpoint: dict[Path, Player] = {}
    for each in filter(played.get, candidates):
        if rounds.episode_set(each, played[each]).estimate(rounds.metric):
            sampling = by_checkpoint.setdefault(each.checkpoint, each)
            if each != sampling and _is_no_worse(rounds, each, sampling, played):
                by_checkpoint[each.checkpoint] = each
    if not by_checkpoint:
        return candidates[0]
    iterations = {each.path: each.iteration for each in rounds.stored[candidates[0].trial]}
    *others, newest = sorted(by_checkpoint.values(), key=lambda p: iterations[p.checkpoint])
    gains = {newest: 0.0}
    for each in others:
        if lead := rounds.lead(each, newest, played):
            # One episode has no interval, but it can agree with training.
            is_backed = lead.size < 2 and each.checkpoint == in_training
            if lead.mean > (0 if is_backed else lead.margin(PICKING_LEVEL)):
                gains[each] = lead.mean
    return max(gains, key=gains.__getitem__)


def _is_no_worse(rounds: Rounds, greedy: Player, sampling: Player, played: Played) -> bool:
    """Among several agents a tie says nothing: in a zero-sum game, any play scores the same."""
    assert greedy.trial.layout
    agents = sum(len(each.agents) for each in greedy.trial.layout.policies.values())
    lead = rounds.lead(greedy, sampling, played)
    if not lead or lead.size < MIN_FOR_GREEDY:
        return False
    return lead.mean > 0 or (lead.mean == 0 and agents == 1)
