"""Takes an iteration's result into the trial's summary, with the warnings that follow from it."""

from collections import Counter
from collections.abc import Iterator

from harness.runs.result import Result
from harness.runs.trial_directory import task_of
from harness.training.tune.state import TrialState

MAX_INCIDENTS = 20


def update_summary(state: TrialState, result: Result) -> None:
    entry, incidents = state.summary, state.incidents
    task = task_of(result.iterations, state.changes)
    if (task, result.curriculum_stage) != (entry.task, entry.curriculum_stage):
        state.doctor.forget_scores()
    entry.update(result, task)
    state.latest = result
    state.doctor.add(result)
    state.scores.add(result, task)
    for each in state.missing_metrics:
        each.add(state.planned.experiment, result)
    state.policy_rows.update({n: p["rows"] for n, p in result.policies.items() if "rows" in p})
    if result.fault:
        cause = result.fault.splitlines()[-1][:200]
        incidents.append(f"Iteration {entry.iterations} went on after: {cause}")
    lacking = _still_lacking(result, state.policy_rows)
    entry.warnings = [*result.warnings, *lacking, *incidents[-MAX_INCIDENTS:]]


def _still_lacking(result: Result, rows: Counter[str]) -> Iterator[str]:
    """What is usual early in a trial, and so is said only at its end."""
    for name in (name for name, count in rows.items() if not count):
        yield f"Policy {name} has had no agent to learn from."
    metric, has_played = result.score_metric, result.self_play is not None and result.episodes
    if metric and result.score is None:
        yield f"A trial has no score, as it has no value of {metric} yet."
    if has_played and result.unnamed_score[0] is None:
        yield "No game against another opponent than itself has ended: it has no rating."
    elif has_played and not metric and result.common_score is None:
        yield (
            "It has not yet ended a game against each fixed opponent, so it has no common_score to "
            "be compared with other trials by."
        )
    if result.stages_left:
        yield (
            f"The curriculum has got to stage {result.curriculum_stage}, and its last is "
            f"{result.curriculum_stages - 1}."
        )
    if not result.episodes:
        yield "No episode has ended, so there is no return."
    if count := result.uncredited_rewards:
        yield (
            f"{count:,} rewards count in the return, but no action is credited with them. They "
            "went to an id that never acted, or came later after an agent's end than any before."
        )
