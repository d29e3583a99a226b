"""Takes an iteration's result into the trial's summary, with the warnings that follow from it."""

import difflib
from collections import Counter
from typing import Any

from harness.envs.vector.episode_stats import MAX_INFO_KEYS
from harness.ratings import GENERAL_SUM
from harness.runs.metric_names import default_score_key, metric_names
from harness.runs.stopping import is_in_last_stage
from harness.runs.trial_directory import task_of
from harness.training.tune.state import TrialState

MAX_WARNINGS = 20
MIN_INFO_VALUES = 10
_CUT_EPISODES = (
    "PBT's rounds cut episodes short, as its trials take turns in a process. Raise search.every, "
    "lower resources.envs_per_runner, or use a smaller population."
)
_RETURNS = ("score", "default_score", "return_mean")
_OUTSIDE_TEAM = (
    "Agents joined a team that seemed fixed, and the central critic does not see them. In a new "
    "run, write env.global_state: mean."
)


_ZERO_SUM = (
    "The agents' rewards add up to 0 in every episode, so the return cannot show progress, nor "
    "pick the best checkpoint. Set preset: selfplay, or compare checkpoints with `harness "
    "tournament`."
)


def update_summary(state: TrialState, result: dict[str, Any]) -> None:
    entry, incidents = state.summary, state.incidents
    task, stage = task_of(result["iterations"], state.changes), result.get("curriculum_stage", 0)
    if (task, stage) != (entry.task, entry.curriculum_stage):
        state.doctor.forget_scores()
    entry.update(result, task)
    state.doctor.add(result)
    state.missing_score.add(result)
    for policy, report in result["policies"].items():
        if "rows" in report:
            state.policy_rows[policy] += report["rows"]
    if "fault" in result:
        cause = result["fault"].splitlines()[-1][:200]
        incidents.append(f"Iteration {entry.iterations} went on after: {cause}")
    if result.get("cut_episodes") and _CUT_EPISODES not in incidents:
        incidents.append(_CUT_EPISODES)
    if result.get("agents_outside_team") and _OUTSIDE_TEAM not in incidents:
        incidents.append(_OUTSIDE_TEAM)
    if result.get("cut_evaluation"):
        incidents.append(
            f"Iteration {entry.iterations} has no evaluation: the run was stopped before its "
            "episodes ended."
        )
    entry.warnings = _warnings(result, state.policy_rows) + incidents[-MAX_WARNINGS:]


def missing_metric(result: dict[str, Any]) -> str | None:
    if not (metric := result.get("missing_curriculum_metric")):
        return None
    close = difflib.get_close_matches(metric, list(metric_names(result)), n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    return (
        f"curriculum.metric is {metric}, which no iteration has had, so the stage cannot end.{hint}"
    )


def few_values(result: dict[str, Any]) -> str | None:
    if (count := result.get("score_count", MIN_INFO_VALUES)) >= MIN_INFO_VALUES:
        return None
    metric = result["score_metric"]
    fix = (
        "Raise evaluation.episodes"
        if metric.startswith("evaluation/")
        else f"Raise training.train_batch_size, or use evaluation/{metric}"
    )
    return (
        f"The score, {metric}, is the mean of only {count} value{'s' * (count > 1)}, so luck may "
        f"pick the best checkpoint. {fix}."
    )


def about_the_game(result: dict[str, Any]) -> list[str]:
    """Warnings that the score does not mean what it seems to."""
    texts = {"zero_sum": _ZERO_SUM, "general_sum": GENERAL_SUM}
    if result.get("score_metric", "score").removeprefix("evaluation/") not in _RETURNS:
        del texts["zero_sum"]
    return [text for key, text in texts.items() if result.get(key)]


def _warnings(result: dict[str, Any], rows: Counter[str]) -> list[str]:
    found = [f"Policy {name} has had no agent to learn from." for name, n in rows.items() if not n]
    if (count := result.get("empty_iterations")) and not found:
        found.append(f"The last {count} of the iterations gave no trainable policy a row.")
    found += filter(None, [missing_metric(result), few_values(result)])
    found += about_the_game(result)
    metric, has_played = result.get("score_metric"), "self_play" in result and result["episodes"]
    if metric and result["score"] is None:
        found.append(f"A trial has no score, as it has no value of {metric} yet.")
    if has_played and result[default_score_key(result)] is None:
        found.append("No game against another opponent than itself has ended: it has no rating.")
    elif has_played and not metric and result["common_score"] is None:
        found.append(
            "It has not yet ended a game against each fixed opponent, so it has no common_score to "
            "be compared with other trials by."
        )
    if not is_in_last_stage(result):
        found.append(
            f"The curriculum has got to stage {result['curriculum_stage']}, and its last is "
            f"{result['curriculum_stages'] - 1}."
        )
    if names := result.get("unreported_metrics"):
        found.append(f"What callbacks log as {names} is not a number, and is not reported.")
    if result.get("dropped_info_keys"):
        found.append(f"The infos hold more numbers than the {MAX_INFO_KEYS} that are reported.")
    if not result["episodes"]:
        found.append("No episode has ended, so there is no return.")
    if count := result["uncredited_rewards"]:
        found.append(
            f"{count:,} rewards came before an agent's first observation or after it was done. "
            "They count in the return, but no action is credited with them."
        )
    if names := result.get("unapplied_masks"):
        found.append(
            f"The action_mask of policy {names} is not applied: it does not fit the action space, "
            "the sampler is RLlib's, or a custom module chooses its own actions and must apply it."
        )
    if key := result.get("missing_mask"):
        found.append(f"env.action_mask asks for masks, but no client has sent any {key}.")
    if names := result.get("unapplied_dropout"):
        found.append(
            f"The dropout in the model of policy {names} is switched off. It would change the "
            "probabilities of actions between sampling and learning, which PPO's ratio compares."
        )
    if causes := result.get("fast_path_failures"):
        found.append(f"A fast path gave way to the plain one, which learns the same: {causes}.")
    return found
