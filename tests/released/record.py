"""Stores what a release does, for later ones to be tested against.

Usage: record.py FOLDER, in each framework's environment, with a checkout of the release on
PYTHONPATH. FOLDER/layers-FRAMEWORK gets a run for each algorithm, an export, and the actions that
they give. FOLDER/surface.json gets the public interface.

The values are read through the internals of commit 9ac7477, which wrote format 1.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from replay import actions_of, critic_inputs
from surface import surface

import harness
from harness.config.settings import installed_framework

HERE = Path(__file__).resolve().parent
SMALL = {"fcnet_hiddens": [3, 2], "conv_filters": [[2, 3, 2], [2, 3, 2]]}
ATTENTION = {"encoder": "attention", "attention_size": 2}
LSTM = {"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 4}
PREVIOUS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}


def settings(framework, algorithm):
    is_appo = algorithm == "APPO"
    custom = {"custom": f"{HERE}/custom_{framework}.py:Custom"}
    models = {
        "all": SMALL | {"critic": "central"} | (ATTENTION | LSTM | PREVIOUS if is_appo else {}),
        "shared": {"fcnet_hiddens": [2], "vf_share_layers": True, "free_log_std": True}
        | {"fcnet_activation": "elu", "conv_activation": "swish"}
        | (ATTENTION if is_appo else LSTM | {"conv_filters": [[1, 4, 4]]}),
        "dense": {"fcnet_hiddens": [3, 2], "critic": "central", "free_log_std": is_appo},
        "custom": custom | (LSTM if is_appo and framework == "tensorflow" else {}),
    }
    return {
        "name": "layers",
        "algorithm": algorithm,
        "framework": framework,
        "env": {"source": f"{HERE}/layers.py:Layers", "normalize": not is_appo},
        "policies": {name: {"agents": name, "model": model} for name, model in models.items()},
        "training": {"lr": 0.03, "train_batch_size": 24, "minibatch_size": 24, "num_epochs": 2},
        "resources": {"gpu": "none", "env_runners": 0, "envs_per_runner": 1},
        "checkpoint": {"every": 3, "keep": 1},
        "stop": {"iterations": 3},
    }


def values_of(run):
    from harness.inference import trained

    loaded, values = trained.load(run, None, None, 0), {}
    for name, network in loaded.networks.items():
        actor = network.actor()
        rows, view = critic_inputs(loaded.layout.policies[name].size)
        state = [np.stack([part] * len(rows)) for part in actor.initial_state]
        is_central = loaded.experiment.settings_of(name).model.critic == "central"
        output = actor.act(rows, state, False, {"critic_view": view} if is_central else {})
        values[name] = output.values.tolist()
    return values


def store(run, target, scratch):
    """Copy what a reader needs, without the paths of this machine."""
    needed = ("experiment.yaml", "plan.json", "summary.json", "source/*.py")
    needed += ("tune/*/result.json", "tune/*/checkpoint_*/*")
    for file in (file for pattern in needed for file in run.glob(pattern)):
        (copy := target / file.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        if file.name in ("plan.json", "summary.json"):
            copy.write_text(file.read_text().replace(f"{HERE}/", "").replace(f"{scratch}/", ""))


def main(folder):
    framework = installed_framework()
    home, expected = folder / f"layers-{framework}", {}
    with tempfile.TemporaryDirectory() as scratch:
        for algorithm in ("PPO", "APPO"):
            name, file = algorithm.lower(), Path(scratch, "layers.yaml")
            file.write_text(yaml.safe_dump(settings(framework, algorithm), sort_keys=False))
            store(harness.train(file, out=Path(scratch, name)).path, home / name, scratch)
            expected[name] = {
                "actions": actions_of(harness.load_policy(home / name)),
                "sampled_actions": actions_of(
                    harness.load_policy(home / name, explore=True, seed=0)
                ),
                "values": values_of(home / name),
                "evaluation": {
                    key: value
                    for key, value in harness.evaluate(home / name, episodes=2).items()
                    if key in ("return_mean", "random")
                },
            }
    harness.export(home / "appo", home / "export")
    description = home / "export/policy.json"
    description.write_text(description.read_text().replace(f"{home}/", ""))
    (home / "expected.json").write_text(json.dumps(expected) + "\n")
    (folder / "surface.json").write_text(json.dumps(surface(), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
