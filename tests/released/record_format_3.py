"""Stores a run and an export with what format 3 adds, and the actions that they give.

Usage: python -m tests.released.record_format_3, in each framework's environment.
"""

import json
import shutil
import tempfile
from pathlib import Path

import harness
from harness.config.settings import installed_framework
from tests.released.replay import actions_of
from tests.support import ROOT, write

HERE = Path(__file__).resolve().parent
NEEDED = (
    "experiment.yaml",
    "summary.json",
    "source/*.py",
    "tune/*/result.json",
    "tune/*/checkpoint_*/*",
)
SMALL = {"fcnet_hiddens": [2], "layer_norm": True}
EYES = {"conv_filters": [[1, 4, 4]], "attention_size": 2}
SETTINGS = {
    "name": "layers",
    "preset": "mappo",
    "env": {
        "source": f"{HERE}/unlike_layers.py:UnlikeLayers",
        "frame_stack": 2,
        "action_mask": "rules.legal",
    },
    "curriculum": {"metric": "iterations", "stages": [{"until": 1}, {"until": 3}, {}]},
    "policies": {
        "fields": {
            "agents": ["all", "shared"],
            "model": EYES | {"rnn": "gru", "lstm_cell_size": 2},
        },
        "vectors": {"agents": ["dense", "custom"], "training": {"normalize_rewards": True}},
    },
    "model": SMALL,
    "training": {"lr": 0.03, "train_batch_size": 24},
    "resources": {"gpu": "none", "env_runners": 0, "envs_per_runner": 1},
    "checkpoint": {"every": 3, "keep": 1},
    "stop": {"iterations": 3},
}


def main():
    home = ROOT / "tests/stored/format-3" / installed_framework()
    with tempfile.TemporaryDirectory() as scratch:
        run = harness.train(write(Path(scratch), SETTINGS), out=Path(scratch, "run")).path
        for file in (file for pattern in NEEDED for file in run.glob(pattern)):
            (copy := home / "run" / file.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    harness.export(home / "run", home / "export")
    (home / "actions.json").write_text(
        json.dumps(actions_of(harness.load_policy(home / "run"))) + "\n"
    )


if __name__ == "__main__":
    main()
