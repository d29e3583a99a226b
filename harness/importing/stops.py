"""The rules of Tune's `stop`, each by the whole path of its metric in RLlib's results."""

import re

from harness.config.renames import imported_from

_RUNNERS = r"(?:(?:env_runners|env_runner_results|sampler_results)/)?"
_RETURN = rf"{_RUNNERS}episode_(?:return|reward)_mean"
_SETTINGS = {
    _RETURN: "stop.return",
    rf"{_RUNNERS}num_env_steps_sampled_lifetime": "stop.env_steps",
    r"(?:info|counters)/num_(?:env_)?steps_sampled": "stop.env_steps",
} | imported_from("stop")
_METRICS = {
    _RETURN: "return_mean",
    rf"{_RUNNERS}episode_len_mean": "episode_len_mean",
    rf"{_RUNNERS}(?:policy_reward|module_episode_returns)_mean/(?P<policy>[^/]+)": "return_mean",
}


def setting_for(path: str) -> str | None:
    """The rule of ours that is the same."""
    return next((ours for theirs, ours in _SETTINGS.items() if re.fullmatch(theirs, path)), None)


def metric_for(path: str, policies: dict[str, str]) -> str | None:
    """What `score` calls the metric. `policies` has our name for each of RLlib's."""
    within = path.removeprefix("evaluation/")
    for theirs, ours in _METRICS.items():
        if match := re.fullmatch(theirs, within):
            policy = match.groupdict().get("policy")
            if policy and policy not in policies:
                return None
            of_policy = f"policies/{policies[policy]}/" if policy else ""
            return f"{path.removesuffix(within)}{of_policy}{ours}"
    return None
