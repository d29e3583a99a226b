"""Lends an iteration's result RLlib's names for its metrics, while on_train_result runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from harness.envs.layout import EnvLayout
from harness.envs.vector.episode_stats import Episode
from harness.learning.trainer import Trainer
from harness.rllib.names import rllib_id

Tree = dict[str, Any]
_LEARNER_NAMES = {"kl": "mean_kl_loss", "kl_coeff": "curr_kl_coeff", "lr": "cur_lr"}


@contextmanager
def rllib_keys(result: Tree, trainer: Trainer, custom_metrics: Tree) -> Iterator[None]:
    """What the block adds or changes stays in the result, and the rest is taken out again.

    `custom_metrics` are the Policy stack's, by RLlib's names.
    """
    layout = trainer.spec.layout
    runners = result.get("callbacks", {}) | _runner_results(result, trainer.recent_episodes, layout)
    runners |= {
        "custom_metrics": custom_metrics,
        "num_episodes_lifetime": result["episodes"],
        "num_env_steps_sampled": trainer.sampled.env_steps,
        "num_env_steps_sampled_lifetime": result["env_steps"],
    }
    learners = {
        name: stats
        | {theirs: stats[ours] for ours, theirs in _LEARNER_NAMES.items() if ours in stats}
        for name, stats in result["policies"].items()
    }
    learners = _with_rllib_ids(learners, layout)
    lent = {
        "env_runners": runners,
        "sampler_results": runners,
        "custom_metrics": custom_metrics,
        "learners": learners,
        "info": {"learner": {name: {"learner_stats": stats} for name, stats in learners.items()}},
        "episodes_total": result["episodes"],
        **{key: value for key, value in runners.items() if key.startswith(("episode_", "policy_"))},
        **dict.fromkeys(("timesteps_total", "num_env_steps_sampled"), result["env_steps"]),
        "num_env_steps_sampled_lifetime": result["env_steps"],
        "num_agent_steps_sampled_lifetime": result["agent_steps"],
    }
    if "evaluation" in result:
        lent["evaluation"] = {
            "env_runners": _runner_results(
                result["evaluation"], trainer.evaluation_episodes, layout
            )
        }
    added = _lend(lent, result)
    try:
        yield
    finally:
        _take_back(added, result)


def _with_rllib_ids(by_policy: Tree, layout: EnvLayout) -> Tree:
    return by_policy | {rllib_id(layout, name): each for name, each in by_policy.items()}


def _runner_results(outcome: Tree, episodes: list[Episode], layout: EnvLayout) -> Tree:
    """As in RLlib, a mean is NaN until an episode has ended."""
    returns, lengths = [each.total for each in episodes], [each.length for each in episodes]
    policies = {name: each.get("return_mean", np.nan) for name, each in outcome["policies"].items()}
    policies = _with_rllib_ids(policies, layout)
    found = {
        "num_episodes": len(episodes),
        "hist_stats": {"episode_reward": returns, "episode_lengths": lengths},
        "module_episode_returns_mean": policies,
        "policy_reward_mean": policies,
    }
    for kind, values in {"return": returns, "reward": returns, "len": lengths}.items():
        for name in ("min", "max", "mean"):
            found[f"episode_{kind}_{name}"] = float(getattr(np, name)(values or np.nan))
    return found


def _lend(lent: Tree, result: Tree) -> Tree:
    """Add a copy of what the result lacks, and return that part."""
    added: Tree = {}
    for key, value in lent.items():
        if key not in result:
            result[key], added[key] = _copied(value), value
        elif isinstance(value, dict) and isinstance(result[key], dict):
            added[key] = _lend(value, result[key])
    return added


def _take_back(added: Tree, result: Tree) -> None:
    for key, value in added.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            _take_back(value, result[key])
            if not result[key] and key != "info":  # Ours has that, even if it is empty.
                del result[key]
        elif key in result and result[key] is value:
            del result[key]


def _copied(tree: Any) -> Any:
    return {key: _copied(each) for key, each in tree.items()} if isinstance(tree, dict) else tree
