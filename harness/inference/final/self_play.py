"""Picks each trial's checkpoint and way of acting by games, as self-play has no fixed task."""

import math
from collections.abc import Sequence

from harness.estimates import Estimate
from harness.inference.final.players import Player
from harness.inference.final.pool import Played
from harness.inference.final.rounds import MIN_UNBEATEN, PICKING_EPISODES, Rounds
from harness.inference.matches import LOSS_RATE

HEAD_TO_HEAD_LEVEL = 0.99
"""An older checkpoint is taken if the interval of this level for its lead is above 0."""
MAX_RIVALS = 8
"""The most trials that every trial plays."""


def pick(rounds: Rounds) -> list[Player]:
    picks = _greedy_where_safe(rounds, _newest_unless_beaten(rounds))
    if len(picks) > 1 and not rounds.experiment.score:
        players = with_opponents(rounds, picks)
        plan = rounds.plan(0, "ranking the trials", PICKING_EPISODES, 0.7)
        rounds.note_pick_scores(players, rounds.pool.play(plan, players))
    return picks


def _newest_unless_beaten(rounds: Rounds) -> list[Player]:
    picks, challengers = {}, []
    for trial, stored in rounds.stored.items():
        *older, newest = sorted(stored, key=lambda each: each.iteration)
        pick = picks[trial] = Player(
            trial, newest.path, trial.experiment.evaluation.explore is False
        )
        # Two greedy players would repeat one game.
        challengers += [
            Player(trial, e.path, opponents=(pick._replace(is_greedy=False),)) for e in older
        ]

    def leads(played: Played) -> dict[Player, Estimate]:
        found = {
            p: rounds.episode_set(p, episodes).estimate("score") for p, episodes in played.items()
        }
        return {player: lead for player, lead in found.items() if lead}

    plan = rounds.plan(2, "playing older checkpoints", PICKING_EPISODES, 0.25)
    played = rounds.pool.play(
        plan,
        challengers,
        challengers,
        lambda so_far: [p for p, e in leads(so_far).items() if e.verdict() != "worse"],
    )
    for player, lead in sorted(leads(played).items(), key=lambda pair: pair[1].mean):
        if lead.verdict(level=HEAD_TO_HEAD_LEVEL) == "better":
            picks[player.trial] = picks[player.trial]._replace(checkpoint=player.checkpoint)
    return list(picks.values())


def _greedy_where_safe(rounds: Rounds, picks: Sequence[Player]) -> list[Player]:
    """Whoever has beaten a greedy player once can repeat those moves. So it must never lose."""
    fixed = _fixed_opponents(rounds)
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
            if not rounds.episode_set(pair[0], played[pair[0]]).info_means[LOSS_RATE]
            for each in pair
        ]

    plan = rounds.plan(3, "trying greedy play", PICKING_EPISODES, 0.45)
    played = rounds.pool.play(plan, [p for pair in pairs.values() for p in pair], (), unbeaten)
    safe, least = unbeaten(played), min(MIN_UNBEATEN, len(plan.seeds))

    def is_kept(greedy: Player, sampling: Player) -> bool:
        lead = rounds.lead(greedy, sampling, played) if greedy in safe else None
        return bool(lead and lead.size >= least and lead.mean >= 0)

    return [p._replace(is_greedy=True) if p in pairs and is_kept(*pairs[p]) else p for p in picks]


def _fixed_opponents(rounds: Rounds) -> list[str]:
    return list(rounds.experiment.self_play.fixed_opponents) if rounds.experiment.self_play else []


def with_opponents(rounds: Rounds, picks: Sequence[Player]) -> list[Player]:
    """In self-play the trials meet each other too, as all may beat the fixed opponents."""
    if not (fixed := _fixed_opponents(rounds)):
        return list(picks)
    alike: dict[str, list[Player]] = {}
    for pick in sorted(picks, key=lambda each: each.trial.id):
        alike.setdefault(pick.trial.task, []).append(pick)
    rivals = {
        task: each[:: math.ceil(len(each) / MAX_RIVALS)] if each[1:] else []
        for task, each in alike.items()
    }
    return [each._replace(opponents=(*fixed, *rivals[each.trial.task])) for each in picks]
