"""Runs and exports that a release wrote, with every kind of layer, act as they did then."""

import json
import runpy

import pytest

import harness
from harness.inference import run_policy
from tests.released.replay import actions_of
from tests.support import ROOT


@pytest.fixture
def stored(framework):
    return ROOT / f"tests/stored/format-1/layers-{framework}"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def close_to(numbers_by_name):
    return {name: pytest.approx(numbers, abs=2e-3) for name, numbers in numbers_by_name.items()}


@pytest.mark.parametrize("run", ["ppo", "appo"])
def test_a_run_gives_the_same_actions_and_scores(stored, expected, run):
    path, then = stored / run, expected[run]
    assert actions_of(harness.load_policy(path)) == close_to(then["actions"])
    sampling = harness.load_policy(path, explore=True, seed=0)
    assert actions_of(sampling) == close_to(then["sampled_actions"])
    scores = harness.evaluate(path, episodes=2)
    assert scores["return_mean"] == pytest.approx(then["evaluation"]["return_mean"], abs=1e-3)
    assert scores["random"]["returns"] == pytest.approx(then["evaluation"]["random"]["returns"])


def test_an_export_gives_the_same_actions_to_every_reader(stored, expected):
    export = stored / "export"
    own_reader = runpy.run_path(str(export / "run_policy.py"))["Policy"]
    for policy in (harness.load_policy(export), run_policy.Policy(export), own_reader(export)):
        assert actions_of(policy) == close_to(expected["appo"]["actions"])


def test_a_new_export_of_a_run_gives_its_actions(stored, expected, tmp_path):
    harness.export(stored / "appo", tmp_path / "export")
    policy = run_policy.Policy(tmp_path / "export")
    assert actions_of(policy) == close_to(expected["appo"]["actions"])
