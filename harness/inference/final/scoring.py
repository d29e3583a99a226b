"""Scores the picks beside the baselines, on episodes that had no part in any choice."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.envs.vector.episode_set import EpisodeSet
from harness.inference.baselines import compared, figures_of
from harness.inference.final.players import Player
from harness.inference.final.pool import Played
from harness.inference.final.rounds import Rounds
from harness.runs.final import Final
from harness.runs.trial_directory import of_latest_task

SCORING_EPISODES = 400
"""The most that `auto` plays."""


def score(rounds: Rounds, picks: Sequence[Player]) -> None:
    hosts = {pick.trial.task: pick for pick in reversed(picks)}
    baselines = {
        task: [
            pick._replace(baseline=name, is_greedy=False) for name in rounds.experiment.baselines
        ]
        for task, pick in hosts.items()
    }
    plan = replace(rounds.plan(1, "scoring", SCORING_EPISODES, 1.0), after=rounds.pick_episodes)
    others = [player for each in baselines.values() for player in each]

    def goes_on(so_far: Played) -> Collection[Player]:
        return () if any(_must_sample(rounds, each) for each in picks) else so_far

    played = rounds.pool.play(plan, [*picks, *others], () if plan.least else others, goes_on)
    if stuck := [each for each in picks if _must_sample(rounds, each)]:
        rounds.pick_scores |= dict.fromkeys(each.trial for each in stuck)
        return score(rounds, [p._replace(is_greedy=False) if p in stuck else p for p in picks])
    for each in (p for p in others if p not in played and p not in rounds.pool.failures):
        rounds.outcome.late.add(each.name)
    sets = {player: rounds.episode_set(player, each) for player, each in played.items() if each}
    is_measured = any(sets[each].estimate(rounds.metric) for each in picks if each in sets)
    metric = rounds.metric if is_measured else "score"
    is_named = is_measured and rounds.experiment.episode_score
    for pick in picks if rounds.pick_episodes else filter(sets.__contains__, picks):
        rounds.outcome.checkpoints[pick.trial.id] = pick.checkpoint
        rounds.outcome.changes |= _changes_to_checkpoints(rounds, pick)
    for pick in filter(sets.__contains__, picks):
        trial = pick.trial
        rounds.outcome.finals[trial.id] = Final(
            **vars(figures_of(sets[pick], metric)),
            iteration=next(e.iteration for e in rounds.stored[trial] if e.path == pick.checkpoint),
            explore=not pick.is_greedy,
            metric=rounds.experiment.score_metric if is_named else None,
            mode=rounds.experiment.score_mode if is_named else "max",
            is_score=bool(is_named or not rounds.experiment.score),
            blocks=sets[pick].block_means(metric),
            pick_score=rounds.pick_scores.get(trial),
            pick_episodes=rounds.pick_episodes,
            baselines={
                each.baseline or "": compared(sets[pick], sets[each], metric, rounds.experiment)
                for each in baselines[trial.task]
                if each in sets
            },
        )
    if any(len(each) < len(plan.seeds) for each in played.values()):
        rounds.outcome.is_undecided |= not _tells_apart(
            rounds, {p.trial.id: sets[p] for p in picks if p in sets}
        )


def _must_sample(rounds: Rounds, pick: Player) -> bool:
    is_free = pick.trial.experiment.evaluation.explore == "auto"
    return is_free and pick.is_greedy and pick in rounds.pool.failures


def _changes_to_checkpoints(rounds: Rounds, pick: Player) -> dict[Path, dict[str, Any]]:
    """The other checkpoints follow `evaluation.explore`, which a resume may have changed."""
    experiment, layout = pick.trial.experiment, pick.trial.layout
    assert layout
    usual, kept = experiment.greedy(layout.policies), rounds.kept[pick.trial.id]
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
    if was_greedy and not pick.is_greedy and text not in rounds.outcome.warnings:
        rounds.outcome.warnings.append(text)
    own = {"greedy": learners if pick.is_greedy else [], "picked": True}
    return changes | {pick.checkpoint: own}


def _tells_apart(rounds: Rounds, sets: dict[str, EpisodeSet]) -> bool:
    """Whether the winner can be told from each baseline and from the next configuration."""
    for name, entry in rounds.entries.items():
        entry.final = rounds.outcome.finals.get(name)
    ranked = [entry for entry in rounds.run.summary.ranked() if entry.final]
    if not ranked or not (final := ranked[0].final) or final.episodes < 2:
        return False
    others = [entry for entry in ranked if entry.params != ranked[0].params] or ranked[1:]
    lead = sets[ranked[0].id].minus(sets[others[0].id], rounds.metric) if others else None
    differences = [lead, *(each.paired for each in final.baselines.values())]
    return not any(each and each.error and each.verdict() == "can't tell" for each in differences)
