"""The checks run once, in order: probe, fit, plan, freeze."""

import time
from dataclasses import FrozenInstanceError

import pytest

from harness import backends
from harness.checks import description, layouts, prepare, replanner
from harness.config import load
from harness.events import RunListener
from harness.hardware.inventory import Machine
from harness.probing.probe import probe_env
from tests.support import case, write

PICTURES = {"env": {"source": case("teamwork.py:Pictures"), "frame_stack": 4}, "preset": "standard"}
SHARED = {"env": {"source": case("copies.py:Traffic"), "args": {"home": "global"}}}
BATCHED = {"env": {"source": "CartPole-v1", "batched": True, "args": {"num_envs": 4}}}


@pytest.fixture
def calls(monkeypatch):
    names = []

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *each: names.append(name) or real(*each))

    monkeypatch.setattr(backends, "can_fork", lambda: False)  # A fork's calls would go uncounted.
    for module in (layouts, replanner):
        count(module, "probe_env")
    for module in (prepare, replanner):
        count(module, "make_plan")
    count(prepare, "expand")
    return names


def prepared_for(folder, config):
    study = load(write(folder, config | {"resources": {"gpu": "none"}}))
    return prepare.prepare(study, folder, RunListener())


@pytest.mark.parametrize("config", [PICTURES, SHARED, BATCHED], ids=["images", "apart", "batched"])
def test_a_sweep_is_probed_fitted_and_planned_once(tmp_path, calls, config):
    search = {"space": {"training.lr": {"grid": [0.1, 0.2]}}}
    prepared = prepared_for(tmp_path, config | {"seeds": [0, 1], "search": search})
    during_the_run = replanner.Replanner(prepared, print)
    for trial in prepared.study.trials:
        during_the_run.replan(trial)
        assert during_the_run.spec_for(trial) is prepared.specs[trial.id]
    assert calls == ["probe_env", "expand", "make_plan"]
    with pytest.raises(FrozenInstanceError):
        prepared.notes = ()


def test_a_fitted_layout_encodes_as_a_new_probe_would(tmp_path):
    spec = prepared_for(tmp_path, PICTURES).first
    fitted, probed = (each.policies["shared"] for each in (spec.layout, probe_env(spec.experiment)))
    assert not spec.experiment.env.normalize
    assert fitted.observations.encoding == probed.observations.encoding


def test_only_an_invented_environment_is_probed_again(tmp_path, calls):
    space = {"env.args.max_steps": {"randint": [2, 9]}, "training.lr": {"uniform": [0.1, 0.2]}}
    search = {"searcher": "optuna", "samples": 1, "space": space}
    config = {"env": {"source": case("arguments.py:Reads")}, "search": search}
    prepared = prepared_for(tmp_path, config)
    (trial,), during_the_run = prepared.study.trials, replanner.Replanner(prepared, print)
    probed = {each.env.args["max_steps"] for each in prepared.study.variants()}
    assert calls == ["probe_env"] * len(probed) + ["expand", "make_plan"]
    new = min(set(range(2, 9)) - probed)
    for steps, expected in ((min(probed), []), (new, ["probe_env"]), (new, [])):
        calls.clear()
        params = {"env.args.max_steps": steps, "training.lr": 0.15}
        spec = during_the_run.spec_for(prepared.study.with_params(trial, params))
        assert (spec.experiment.env.args["max_steps"], calls) == (steps, expected)
    assert len(prepared.layouts) == len(probed)


@pytest.fixture
def crowd_on(tmp_path, monkeypatch):
    """What `check` says of a costly simulator with 64 agents, on a machine with so many cores."""

    def now():
        return now.clock[0]

    def crowd_on(cores, **settings):
        now.clock = [0.0]
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", now)
            patch.setattr(Machine, "cores", lambda _: cores)
            patch.setattr(Machine, "memory", lambda _: 64 << 30)
            config = {"preset": "standard", "env": {"source": case("paced.py:Crowd")}} | settings
            return description.describe(prepared_for(tmp_path, config))

    return crowd_on


@pytest.mark.parametrize(
    ("cores", "training", "batch", "minibatches"),
    [(2, {}, 128, 8), (32, {}, 1024, 64), (32, {"train_batch_size": 100}, 100, 8)],
)
def test_every_core_samples_and_only_the_presets_batch_grows(
    crowd_on, cores, training, batch, minibatches
):
    found = crowd_on(cores, training=training)
    assert found["plan"]["trials"]["trial_000"]["env_runners"] >= cores
    assert found["training"]["train_batch_size"] == batch
    assert found["training"]["num_minibatches"] == minibatches


def test_a_step_is_measured_with_its_part_of_a_reset_and_gives_the_runs_time(crowd_on):
    found = crowd_on(2, stop={"env_steps": 100_000})
    assert found["step_seconds"] == pytest.approx(0.03)
    assert found["expected_seconds"] == pytest.approx(1500, rel=0.05)
    assert crowd_on(2, stop={"return": 1})["expected_seconds"] is None
