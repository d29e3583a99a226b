"""Callbacks see the live environments, the real episodes, and the results that RLlib gives."""

import pytest
import ray

from harness.checks import code as code_checks
from harness.config import load
from harness.probing.probe import probe_env
from tests.backends.support import settings
from tests.support import case, warned, write
from tests.training.test_runs import summary

pytestmark = pytest.mark.ray


def calling(name, env="Settable", **args):
    config = settings(f"levels.py:{env}", args=args)
    config["rllib"]["callbacks"] = {"callbacks_class": case(f"callbacks.py:{name}")}
    return config


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
@pytest.mark.parametrize("name", ["Remake", "SetTask", "SetAttribute"])
def test_rllibs_recipes_for_a_curriculum_reach_every_copy(build, framework, sampler, name):
    algorithm = build(calling(name, length=7), sampler=sampler, envs_per_runner=3).algorithm
    returns = [algorithm.train()["info"]["level"] for _ in range(3)]
    assert (returns[0], returns[2]) == (1, 5)


def test_they_reach_a_remote_runner_and_one_that_replaces_it(build, framework):
    trainer = build(calling("Remake"), env_runners=1, envs_per_runner=2)
    assert [trainer.algorithm.train()["return_mean"] for _ in range(2)] == [1, 5]
    ray.kill(trainer.runners.pool.live[1])
    assert trainer.algorithm.train()["faults"] == 1
    assert trainer.algorithm.train()["return_mean"] == 5


def test_an_error_in_a_function_for_each_runner_comes_back_from_a_remote_one(build, framework):
    algorithm = build(calling("PerIteration"), env_runners=1).algorithm
    with pytest.raises(AttributeError, match="no_such_method"):
        algorithm.env_runner_group.foreach_env(lambda env: env.no_such_method())
    assert "faults" not in algorithm.train()


@pytest.mark.parametrize(("name", "sampler"), [("SetsUp", "columnar"), ("OnCreation", "rllib")])
def test_environments_can_be_set_up_before_their_first_episode(build, framework, name, sampler):
    algorithm = build(calling(name), sampler=sampler, envs_per_runner=2).algorithm
    assert algorithm.train()["info"]["level"] == 3


def test_on_train_result_reads_rllibs_keys_and_what_it_logs_is_kept(build, framework):
    config = calling("ReadsResults", level=2, length=4) | {"evaluation": {"every": 1}}
    result = build(config).algorithm.train()
    assert result["read"] == [2, 2, 4, 120, 2, 0.01, 2]
    assert (result["custom_metrics"], result["callbacks"]) == ({"added": 8}, {"num_promotions": 9})
    assert "env_runners" not in {*result, *result["evaluation"]}
    assert result["info"].keys() == {"level", "stats/episodes"}


def test_no_metric_is_dropped_for_its_name(build, framework):
    algorithm = build(calling("AwkwardNames", level=7, length=5), sampler="rllib").algorithm
    names = "num_collisions", "episode_cost", "agent_distance", "sample", "episode_return_mean"
    for result in (algorithm.train(), algorithm.train()):
        assert result["callbacks"] == pytest.approx(dict.fromkeys(names, 7))
        assert result["read"] == pytest.approx(7)


def test_on_episode_end_sees_each_real_episode_once_before_its_reset(build, framework):
    trainer = build(calling("Witness", "Relay"), sampler="rllib")
    result, runner = trainer.step().row(), trainer.algorithm.env_runner_group.local_env_runner
    callbacks = runner._callbacks[0] if framework == "torch" else runner.callbacks
    assert callbacks.ends == [(True, {"leg": 4}, 4)] * 30
    assert (result["episodes"], result["policies"]["shared"]["rows"]) == (30, 120)


def test_a_stage_is_not_passed_on_what_callbacks_logged_in_the_one_before(build, framework):
    stages = [{"args": {"level": level}, "until": 3} for level in (4, 1)] + [{}]
    config = calling("LogsLevel", length=7)
    config["curriculum"] = {"metric": "callbacks/level", "stages": stages}
    algorithm = build(config, sampler="rllib", envs_per_runner=2).algorithm
    results = [algorithm.train() for _ in range(7)]  # Three iterations confirm a threshold.
    assert [each["callbacks"]["level"] for each in results] == pytest.approx([4] * 3 + [1] * 4)
    assert results[-1]["curriculum_stage"] == 1
    assert bool(warned(results[0], "log as outcome is not")) == (framework == "tensorflow")


def test_make_env_from_an_episodes_hook_waits_for_the_end_of_the_batch(build, framework):
    trainer = build(calling("RemakesMidBatch", length=7), sampler="rllib")
    assert [trainer.step().row()["info"]["level"] for _ in range(2)] == [1, 5]


def test_a_hook_of_the_other_stack_is_refused(framework, tmp_path):
    config = calling("DoubleRewards") | {"framework": framework}
    experiment = load(write(tmp_path, config)).experiment
    refusals = code_checks.refusals(experiment, probe_env(experiment))
    expected = [True] if framework == "torch" else []
    assert ["never calls on_postprocess_trajectory" in each for each in refusals] == expected


def test_a_callback_can_end_the_trial(cli, tmp_path):
    config = calling("Stops", level=4) | {"resources": {"gpu": "none"}, "report": {"play": False}}
    result = cli("train", write(tmp_path, config), "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    (trial,) = summary(tmp_path / "run")["trials"]
    assert (trial["status"], trial["iterations"], trial["checkpoint_iteration"]) == (
        "finished",
        1,
        1,
    )
