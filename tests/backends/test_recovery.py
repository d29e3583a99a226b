"""Faults of runners and environments."""

import dataclasses
import importlib

import pytest

from harness import TrialError
from harness.learning.trainer import Trainer
from harness.plan.resources import TrialPlan
from tests.backends.support import settings


@pytest.fixture
def flaky(tmp_path):
    def flaky(faults, algorithm="PPO", **args):
        (folder := tmp_path / "tickets").mkdir()
        for number in range(faults):
            (folder / str(number)).touch()
        args = {"folder": str(folder), **args}
        return settings("teamwork.py:Flaky", algorithm, args, train_batch_size=40)

    return flaky


def test_an_environment_that_raises_now_and_then_is_opened_again(build, flaky):
    trainer = build(flaky(3))
    results = [trainer.step().row() for _ in range(5)]
    assert [result.get("faults") for result in results] == [None, 1, 1, 1, None]
    assert results[1]["fault"].endswith("LookupError: the antenna fell off")
    assert (results[-1]["env_steps"], results[-1]["agent_steps_trained"]) == (200, 800)


def test_restarts_are_bounded_and_the_cause_is_kept(build, flaky):
    trainer = build(flaky(9) | {"recovery": {"restarts": 1}})
    with pytest.raises(TrialError, match=r"(?s)after 1 restarts.*teamwork.py.*antenna fell off"):
        [trainer.step().row() for _ in range(3)]


def test_old_faults_are_forgiven(build, flaky):
    trainer = build(flaky(2, after=850) | {"recovery": {"restarts": 1}})
    assert sum(trainer.step().row().get("faults", 0) for _ in range(44)) == 2


@pytest.mark.parametrize("in_rllib", [False, True])
@pytest.mark.ray
def test_a_runner_that_dies_is_replaced_and_the_batch_stays_whole(build, flaky, in_rllib):
    trainer = build(flaky(1, "APPO", fault="exit"), env_runners=1, in_rllib=in_rllib)
    results = [trainer.step().row() for _ in range(4)]
    assert sum(result.get("faults", 0) for result in results) == 1
    assert "runner's process died" in results[1]["fault"]
    assert [result["env_steps"] for result in results] == [40, 80, 120, 160]
    assert results[-1]["live_runners"] == 1


@pytest.mark.parametrize("gpus", [0, 0.3333, 1])
@pytest.mark.ray
def test_rllib_asks_for_what_the_plan_reserves(build, framework, gpus):
    trainer = build(settings("tasks.py:Steady"), in_rllib=True)
    algorithm_class = type(trainer.algorithm)
    plan = TrialPlan(env_runners=3, learner_cpus=2, gpus=gpus)
    configure = importlib.import_module(algorithm_class.__module__).configure
    config = configure(dataclasses.replace(trainer.spec, plan=plan))
    learner = {"CPU": 2} | ({"GPU": gpus} if gpus else {})
    assert algorithm_class.default_resource_request(config).bundles == [learner, *[{"CPU": 1}] * 3]
    with pytest.raises(TrialError, match="but the plan reserved"):
        algorithm_class.check_resources(config, TrialPlan(env_runners=2))
    sharing = dataclasses.replace(plan, learner_cpus=0)
    config = configure(dataclasses.replace(trainer.spec, plan=sharing))
    algorithm_class.check_resources(config, sharing)


def test_weights_on_the_cpu_fail_a_trial_that_was_given_a_gpu(build, framework):
    trainer = build(settings("tasks.py:Steady"))
    spec = dataclasses.replace(trainer.spec, plan=TrialPlan(gpus=1))
    with pytest.raises(TrialError, match="weights are on the CPU"):
        Trainer(spec, list(trainer.learners.values()), trainer.runners)
