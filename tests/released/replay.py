"""What is asked of a stored run, both when it is recorded and when it is tested."""

import json
import runpy
from pathlib import Path

import numpy as np

import harness
from harness.config import validation


def actions_of(policy):
    """Two episodes of each agent's actions, as flat lists."""
    env = runpy.run_path(str(Path(__file__).with_name("layers.py")))["Layers"]()
    taken = {agent: [] for agent in env.observation_spaces}
    for seed in (0, 1):
        observations, infos = env.reset(seed=seed)
        step = observations, {}, {}, {}, infos
        while actions := policy.act(*step[:4], _with_mask_twice(step[4])):
            for agent, action in actions.items():
                taken[agent] += [int(action["friend"]), *action["dial"].astype(float).round(4)]
            step = env.step(actions)
    return taken


def moves_of(policy):
    """The moves in the game of cases/games.py, for 20 observations of each side."""
    seen = np.random.default_rng(0).normal([1, 0.5, 50], 2, (20, 2, 3)).astype(np.float32)
    moves = [policy.act({"blue_0": blue, "red_0": red}) for blue, red in seen]
    return {agent: [int(each[agent]) for each in moves] for agent in moves[0]}


def play(policy, run):
    return moves_of(policy) if (run / "source/games.py").exists() else actions_of(policy)


def behaviour_of(run, **options):
    scores = harness.evaluate(run, episodes=2, **options)
    return {
        "actions": play(harness.load_policy(run), run),
        "sampled_actions": play(harness.load_policy(run, explore=True, seed=0), run),
        "chosen": [scores["trial"], scores["iteration"]],
        "returns": {name: each["returns"] for name, each in scores["policies"].items()},
    }


def settings_of(study, run):
    """Each trial's settings, with those of each policy as they take effect."""
    trials = []
    for experiment in study.variants():
        found = experiment.model_dump(exclude={"model", "training", "policies", "resources"})
        # Later releases have these settings, and count a smoothing window only if it is written.
        assert found.pop("baselines", {}) == {}
        assert found["evaluation"].pop("final_episodes", "auto") == "auto"
        assert found.pop("include", []) == []
        assert found["checkpoint"].pop("every_time", 300) == 300
        assert {found["env"].pop(key, "auto") for key in ("autoreset", "action_scale")} == {"auto"}
        found["env"].pop("is_lenient", None)
        found["rllib"]["reporting"] = {k: v or 100 for k, v in found["rllib"]["reporting"].items()}
        found["env"]["scale_bounds"] = experiment.env.scales_wide_bounds
        for name in validation.with_networks(experiment):
            policy = experiment.settings_of(name)
            found[f"policy {name}"] = used = {
                key: value
                for section in ("model", "training")
                for key, value in getattr(policy, section).model_dump().items()
                if not validation.why_unused(experiment, policy, section, key)
            }
            used["rnn"] = "lstm" if used.pop("use_lstm", False) else used["rnn"]
            for key in ("recompute_advantages", "anchor_coeff"):
                if not used.get(key):  # As before there was such a setting.
                    used.pop(key, None)
            used["anneal_lr"] = used.get("anneal_lr", False)
        trials.append(found)
    return json.loads(json.dumps(trials).replace(f"{run}/", ""))


def _with_mask_twice(infos):
    """Format 3's run has its mask under the second key."""
    return {a: info | {"rules": {"legal": info["action_mask"]}} for a, info in infos.items()}


def critic_inputs(size):
    """Three rows of zeros and ones, which are valid flags for a list too, and three states."""
    rng = np.random.default_rng(0)
    rows, states = rng.integers(2, size=(3, size)), rng.normal(size=(3, 2))
    return rows.astype(np.float32), states.astype(np.float32)
