"""Runs and exports that a release wrote, with every kind of layer, act as they did then."""

import json
import runpy

import numpy as np
import pytest

import harness
from harness import backends, usercode
from harness.algorithms.interfaces import TrialSpec
from harness.algorithms.minibatches import TrainBatch
from harness.inference import run_policy
from harness.plan import TrialPlan
from harness.runs import checkpoint
from harness.runs.reader import StoredRun
from harness.sampling.probe import probe_env
from tests.released.replay import actions_of, critic_inputs
from tests.support import ROOT


@pytest.fixture
def stored(framework):
    yield ROOT / f"tests/stored/format-1/layers-{framework}"
    usercode.forget_all_but(())  # Each run has its own layers.py.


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


@pytest.mark.parametrize("run", ["ppo", "appo"])
def test_a_checkpoint_loads_whole_with_its_critic_and_trains_on(stored, expected, run):
    experiment = StoredRun.open(stored / run).study().experiment
    trainer = backends.build_trainer(TrialSpec(experiment, probe_env(experiment), TrialPlan(), 0))
    snapshot = checkpoint.read(stored / run / "tune/trial_000/checkpoint_000003")
    trainer.load_snapshot(snapshot)
    np.testing.assert_equal(trainer.snapshot().policies, snapshot.policies)

    values = {}
    for name, spaces in trainer.spec.layout.policies.items():
        rows, view = critic_inputs(spaces.size)
        actor = trainer.runners.local_worker.models[name].make_actor(np.random.default_rng())
        states = [np.stack([part] * 3) for part in actor.initial_state]
        shape = (3, 1) if states else (3,)
        columns = {"obs": rows, "critic_view": view, "actions": np.zeros((3, 3), np.float32)}
        columns = {key: array.reshape(*shape, -1) for key, array in columns.items()}
        learner = trainer.learners[name]
        outputs = learner.evaluate(TrainBatch(columns, np.ones(shape, bool), states))
        values[name] = outputs["vf_preds"].ravel().tolist()
    assert values == close_to(expected[run]["values"])

    trainer = backends.build_trainer(trainer.spec)  # TensorFlow has traced the columns above.
    trainer.load_snapshot(snapshot)
    assert (trainer.step()["env_steps"], trainer.iteration) == (4 * 24, 4)


def test_an_export_gives_the_same_actions_to_every_reader(stored, expected):
    export = stored / "export"
    own_reader = runpy.run_path(str(export / "run_policy.py"))["Policy"]
    for policy in (harness.load_policy(export), run_policy.Policy(export), own_reader(export)):
        assert actions_of(policy) == close_to(expected["appo"]["actions"])


def test_a_new_export_of_a_run_gives_its_actions(stored, expected, tmp_path):
    harness.export(stored / "appo", tmp_path / "export")
    policy = run_policy.Policy(tmp_path / "export")
    assert actions_of(policy) == close_to(expected["appo"]["actions"])


@pytest.mark.parametrize(("number", "stage"), [(2, None), (3, 2)])
def test_a_later_format_gives_the_same_actions_loads_whole_and_trains_on(framework, number, stage):
    home = ROOT / f"tests/stored/format-{number}" / framework
    expected = close_to(json.loads((home / "actions.json").read_text()))
    for path in (home / "run", home / "export"):
        assert actions_of(harness.load_policy(path)) == expected
    assert actions_of(run_policy.Policy(home / "export")) == expected

    experiment = StoredRun.open(home / "run").study().experiment
    trainer = backends.build_trainer(TrialSpec(experiment, probe_env(experiment), TrialPlan(), 0))
    trainer.load_snapshot(
        snapshot := checkpoint.read(home / "run/tune/trial_000/checkpoint_000003")
    )
    np.testing.assert_equal(trainer.snapshot().policies, snapshot.policies)
    result = trainer.step()
    assert (result["env_steps"], result.get("curriculum_stage")) == (4 * 24, stage)
    usercode.forget_all_but(())


def test_a_run_of_format_1_keeps_the_mean_for_its_central_critic(stored):
    assert StoredRun.open(stored / "ppo").study().experiment.env.global_state == "mean"
