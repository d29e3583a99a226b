"""Stores tiny runs and exports of a release, with what they give, for later ones to be tested on.

Usage, from a checkout of the release and in each framework's environment: python record.py FOLDER.
FOLDER is this checkout's tests/stored/format-N. The stored files are never made again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from replay import behaviour_of, settings_of

import harness
from harness.config.settings import installed_framework
from harness.runs.reader import StoredRun

HERE = Path(__file__).resolve().parent
CODE = (HERE / "layers.py", HERE / "unlike_layers.py", HERE.parent / "cases/games.py")
KEPT = ("*.yaml", "*.json", "source/*.py", "tune/*/result.json", "tune/*/checkpoint_*/*")
TINY = {
    "model": {"fcnet_hiddens": [2]},
    "training": {"lr": 0.03, "train_batch_size": 24},
    "resources": {"gpu": "none", "env_runners": 0, "envs_per_runner": 1},
    "checkpoint": {"every": 3, "keep": 1},
    "stop": {"iterations": 3},
}
FIELDS = {"conv_filters": [[1, 4, 4]], "attention_size": 2, "rnn": "gru", "lstm_cell_size": 2}
RUNS = {
    "curriculum": {
        "preset": "mappo",
        "env": {
            "source": "unlike_layers.py:UnlikeLayers",
            "frame_stack": 2,
            "action_mask": "rules.legal",
        },
        "curriculum": {"metric": "iterations", "stages": [{"until": 1}, {"until": 3}, {}]},
        "policies": {
            "fields": {"agents": ["all", "shared"], "model": FIELDS},
            "vectors": {"agents": ["dense", "custom"], "training": {"normalize_rewards": True}},
        },
        "model": {"fcnet_hiddens": [2], "layer_norm": True},
    },
    "self-play": {
        "preset": "selfplay",
        "env": {"source": "games.py:Higher", "args": {"rounds": 2}},
        "self_play": {"snapshot_every": 1, "pool": 2, "opponents": ["games.py:one"]},
    },
    "sweep": {
        "env": {"source": "games.py:Higher", "normalize": True, "scale_bounds": "always"},
        "model": {"fcnet_hiddens": [2], "lstm_cell_size": 2},
        "training": {"train_batch_size": 24},
        "search": {
            "space": {"algorithm": {"grid": ["PPO", "APPO"]}, "model.use_lstm": {"grid": [True]}}
        },
    },
}


def store(run, target, project):
    """Copy what a reader needs, as if it had been made in a container."""
    for file in (file for pattern in KEPT for file in run.glob(pattern)):
        (copy := target / file.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        if file.parent == run:
            text = file.read_text().replace(str(project), "/workspace/user")
            for folder in (HERE, target.parents[1], sys.prefix, Path.cwd()):
                text = text.replace(str(folder), "/workspace")
            copy.write_text(text)


def main(folder):
    for name, settings in RUNS.items():
        home = folder / f"{name}-{installed_framework()}"
        with tempfile.TemporaryDirectory() as project:
            for file in CODE:
                shutil.copy(file, project)
            (file := Path(project, f"{name}.yaml")).write_text(yaml.safe_dump(TINY | settings))
            store(harness.train(file, out=Path(project, "run")).path, home / "run", project)
        harness.export(home / "run", home / "export")
        (home / "expected.json").write_text(json.dumps(behaviour_of(home / "run")) + "\n")
    runs = sorted(each.parent for each in folder.parent.rglob("summary.json"))
    lines = (
        f'"{run.relative_to(folder.parent)}": '
        + json.dumps(settings_of(StoredRun.open(run).study(), run))
        for run in runs
    )
    (folder.parent / "settings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
