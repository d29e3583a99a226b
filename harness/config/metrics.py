"""Checks the name of a metric against those that an experiment's results can have."""

import re

from harness.config.settings import Experiment
from harness.wording import closest

_OUTCOMES = ["score", "return_mean", "episode_len_mean"]
_COUNTERS = ["iterations", "env_steps", "agent_steps", "episodes"]
_FOR_CURRICULA = [*_OUTCOMES, *(f"evaluation/{name}" for name in _OUTCOMES), *_COUNTERS]
_FIXED_NAMES = [*_FOR_CURRICULA, "default_score", "agent_steps_trained", "uncredited_rewards"]
_FIXED_NAMES += ["evaluation/episodes", "seconds/sampling", "seconds/learning"]
_FIXED_NAMES += ["seconds/environment", "seconds/runner"]
_OPEN_NAMES = re.compile(r"(evaluation/)?(info|policies)/.+|callbacks/.+")
"""Only a result shows which of these there are."""
_ADDED_LATER = re.compile(
    r"seconds/total|[cg]pu/.+|progress|live_runners|score_(age|count|sem|span)"
)
"""A result gets these after its score."""
_RATINGS = ["self_play/rating", "self_play/rating_low", "self_play/rating_high"]
_OPPONENTS_METRIC = re.compile(r"self_play/opponents/(.+)/(games|(win|draw|loss)_rate)")


def is_metric(name: str) -> bool:
    """Whether `score` may name it, in some experiment without callbacks of its own."""
    return is_built_in(name) or bool(_OPEN_NAMES.fullmatch(name))


def is_built_in(name: str) -> bool:
    """Whether the settings alone show that it will be measured, given time."""
    return name in _FIXED_NAMES or _is_from_self_play(name)


def is_counter(name: str) -> bool:
    """Whether it is exact, so that no luck is in it."""
    return name in (*_COUNTERS, "agent_steps_trained")


def is_rating(name: str) -> bool:
    """For an experiment with self-play."""
    return name in (*_RATINGS, "score", "default_score")


def score_problem(experiment: Experiment, metric: str) -> str | None:
    # on_train_result may add any key to a result.
    may_be_own = experiment.rllib.callbacks.callbacks_class and not _ADDED_LATER.fullmatch(metric)
    if not (is_metric(metric) or may_be_own):
        key = metric.removeprefix("evaluation/")
        prefix, hint = metric.removesuffix(key), ""
        names = [name.removeprefix(prefix) for name in _FIXED_NAMES if name.startswith(prefix)]
        if close := closest(key, names, 0.8):
            hint = f" Did you mean {prefix}{close}?"
        elif "/" not in key:
            hint = f" A number in the infos is {prefix}info/{key}."
        return (
            f"is {metric}, which is not a metric that a score can be.{hint} Write info/KEY, "
            "return_mean, episode_len_mean, policies/NAME/KEY, any of those after evaluation/, "
            "callbacks/KEY, self_play/KEY, env_steps or iterations."
        )
    every, last = experiment.evaluation.every, experiment.stop.iterations
    if metric.startswith("evaluation/") and every and last and last < every:
        return f"is never measured: evaluation.every is {every}, and stop.iterations is {last}."
    if re.fullmatch(r"evaluation/policies/[^/]+/(?!return_mean$).*", metric):
        return f"is {metric}, but an evaluation has only each policy's return_mean."
    return _self_play_problem(experiment, metric) or _why_never_measured(experiment, metric)


def curriculum_metric_problem(experiment: Experiment, metric: str) -> str | None:
    is_known = metric in _FOR_CURRICULA or (metric == "default_score" and experiment.score)
    if not (is_known or _OPEN_NAMES.fullmatch(metric)):
        return (
            f"is {metric}, which is not a metric. Write score, return_mean, env_steps, "
            "iterations, info/KEY, callbacks/KEY, policies/NAME/KEY or evaluation/score."
        )
    return _why_never_measured(experiment, metric)


def _why_never_measured(experiment: Experiment, metric: str) -> str | None:
    names = list(experiment.blocks) or ["shared"]
    policy = re.match(r"(?:evaluation/)?policies/([^/]*)", metric)
    if metric.startswith("evaluation/") and not experiment.evaluation.every:
        return "is never measured: set evaluation.every."
    if metric.startswith("callbacks/") and not experiment.rllib.callbacks.callbacks_class:
        return "is never measured: there are no callbacks."
    if policy and experiment.policies != "per_agent" and policy[1] not in names:
        return f"names none of the policies {', '.join(names)}."
    return None


def _is_from_self_play(name: str) -> bool:
    return name == "common_score" or name.startswith("self_play/")


def _self_play_problem(experiment: Experiment, metric: str) -> str | None:
    if not (settings := experiment.self_play):
        return "is never measured: there is no self_play." if _is_from_self_play(metric) else None
    if metric == "self_play/pool_size" or not (_is_from_self_play(metric) or is_rating(metric)):
        return None
    if settings.latest == 1:
        return "is never measured: with self_play.latest: 1 no other opponent is met."
    if is_rating(metric) or metric == "common_score":
        return None
    opponents = [*settings.fixed_opponents, "pool"]
    opponents += [f"past_{age}" for age in range(1, settings.pool + 1)]
    if (match := _OPPONENTS_METRIC.fullmatch(metric)) and match[1] in opponents:
        return None
    return (
        f"is {metric}, which self-play does not measure. Write self_play/rating, common_score, or "
        "self_play/opponents/NAME/win_rate, draw_rate or loss_rate, where NAME is "
        f"{', '.join(settings.fixed_opponents)}, pool or past_1."
    )
