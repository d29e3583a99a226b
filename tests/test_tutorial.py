"""The files of docs/tutorial.md."""

import ast
import re
import subprocess
import sys

import pytest
import yaml

import harness
from harness import config, usercode
from tests.support import ROOT

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)


@pytest.fixture
def project(tmp_path):
    """A folder with the page's files. Each block's first line is a comment that names it."""
    for kind, text in BLOCKS:
        if kind != "bash":
            (tmp_path / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    yield tmp_path
    usercode.forget_all_but(())


def test_the_sweep_has_two_rates_with_five_seeds(project):
    trials = config.load(project / "sweep.yaml").trials
    assert [(each.params["training.lr"], each.seed) for each in trials] == [
        (rate, seed) for rate in (1e-4, 2e-3) for seed in range(5)
    ]


def test_the_environment_trains_and_its_export_plays(project, build, save):
    trainer = build(yaml.safe_load((project / "radios.yaml").read_text()), paths="planned")
    for _ in range(3):
        result = trainer.step().row()
    assert "delivered" in result["info"]
    harness.evaluate(run := save(trainer), episodes=1, overrides=["evaluation.final_episodes=10"])
    harness.export(run, project / "exported")
    printed = subprocess.check_output([sys.executable, "play.py"], cwd=project, text=True)
    assert ast.literal_eval(printed)["delivered"] > 0.5  # At random, it is 1 in 64.
