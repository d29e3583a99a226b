"""Settings really take effect, for each policy and alike on both frameworks."""

import numpy as np
import pytest
import ray

from harness.errors import TrialError
from harness.learning.losses import Coefficients
from harness.runs import checkpoint
from tests.backends.support import add_advantages, sample, scrambled, updated
from tests.support import case


def steady(algorithm="PPO", a=None, b=None, source="Steady", **more):
    return {
        "preset": "rllib",
        "algorithm": algorithm,
        "env": {"source": case(f"tasks.py:{source}")},
        "policies": {"a": {"agents": "a_*", **(a or {})}, "b": {"agents": "b_*", **(b or {})}},
        "model": {"fcnet_hiddens": [8]},
        "training": {"train_batch_size": 100, "minibatch_size": 50, "num_epochs": 2, "lr": 0.02},
    } | more


def distance(before, after):
    return max(np.abs(before[key] - after[key]).max() for key in before)


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_each_policy_values_a_truncated_stream_by_its_own_gamma(build, algorithm, sampler):
    config = steady(algorithm, {"training": {"gamma": 0.5}}, {"training": {"gamma": 0.8}})
    config["training"] |= {
        "lr": [[0, 0.05], [400, 0.003]],
        "train_batch_size": 20,
        "minibatch_size": None,
        "num_epochs": 8,
    }
    trainer = build(config, sampler=sampler, envs_per_runner=5)
    for _ in range(20):
        trainer.step()
    values = {
        name: add_advantages(trainer, name, rollout).columns["vf_preds"].mean()
        for name, rollout in sample(trainer, 8).items()
    }
    assert values == pytest.approx({"a": 2, "b": 5}, rel=0.05)


def test_models_and_updates_follow_each_policys_block(build, framework):
    a = {"model": {"fcnet_hiddens": [5, 3], "vf_share_layers": True}}
    a["training"] = {"num_epochs": 3, "minibatch_size": 1000, "lr": 1e-3}
    trainer = build(steady(a=a))
    before = {name: learner.get_weights(name) for name, learner in trainer.learners.items()}
    reports = trainer.step().row()["policies"]
    sizes = {name: sum(array.size for array in each.values()) for name, each in before.items()}
    assert sizes == {"a": (5 + 5) + (15 + 3) + (6 + 2) + (3 + 1), "b": 2 * (8 + 8) + 18 + 9}
    assert [reports[name]["gradient_steps"] for name in "ab"] == [3, 8]
    # While a gradient keeps its sign, each of Adam's steps is as long as the learning rate.
    assert distance(before["a"], trainer.learners["a"].get_weights("a")) == pytest.approx(
        3e-3, rel=0.02
    )


def test_a_frozen_policy_acts_and_stays_as_it_is(build, framework):
    trainer = build(steady(a={"trainable": False}))
    before = trainer.policy_weights().weights
    result = trainer.step().row()
    after = trainer.policy_weights().weights
    assert distance(before["a"], after["a"]) == 0 < distance(before["b"], after["b"])
    assert (result["agent_steps"], result["agent_steps_trained"]) == (400, 200)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_grad_clip_and_the_loss_weights_reach_the_loss(build, framework, algorithm):
    weights = {"vf_loss_coeff": 0.25, "entropy_coeff": 0.5, "use_kl_loss": True, "kl_coeff": 3}
    trainer = build(steady(algorithm, {"training": {"grad_clip": 1e-13}}, {"training": weights}))
    before = trainer.learners["a"].get_weights("a")
    b = trainer.step().row()["policies"]["b"]
    # Far below Adam's epsilon, the step shrinks with the gradient.
    assert distance(before, trainer.learners["a"].get_weights("a")) < 1e-5
    parts = b["policy_loss"] + 0.25 * b["vf_loss"] - 0.5 * b["entropy"] + 3 * b["kl"]
    assert b["total_loss"] == pytest.approx(parts, abs=1e-4)
    assert b["kl"] > 0


def test_appo_takes_minibatches_of_the_size_asked_for_and_counts_each_row_once(build):
    config = steady("APPO", {"training": {"minibatch_size": 16, "num_epochs": 1}})
    config["policies"]["b"]["training"] = {"minibatch_size": None, "num_epochs": 1, "gamma": 0}
    config["training"]["train_batch_size"] = 30
    trainer = scrambled(build(config))
    assert build(config).step().row()["policies"]["a"]["gradient_steps"] == 4  # For 60 rows.

    rollout = add_advantages(trainer, "b", sample(trainer, 30)["b"])
    stats = updated(trainer.learners["b"], "b", rollout, Coefficients(0, 0, 0))
    assert (len(rollout), stats["gradient_steps"]) == (60, 1)
    errors = rollout.columns["vf_preds"] - rollout.columns["value_targets"]
    assert stats["vf_loss"] == pytest.approx(0.5 * np.mean(errors**2), rel=1e-4)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_a_truncation_is_bootstrapped_from_the_learners_value_not_the_runners(build, algorithm):
    trainer = build(steady(algorithm, {"training": {"gamma": 0.5}}))
    rollout = sample(trainer, 8)["a"]
    # The weights change after the sample, as they do while a remote runner is a batch ahead.
    columns = add_advantages(scrambled(trainer), "a", rollout).columns
    value, last = columns["vf_preds"][0], columns["truncateds"]
    assert abs(value) > 0.1 and last.sum() == 4
    np.testing.assert_allclose(columns["value_targets"][last], 1 + 0.5 * value, rtol=1e-4)


def test_vf_clip_param_caps_the_value_loss_and_stops_its_gradient(build):
    trainer = build(steady(a={"training": {"vf_clip_param": 0.25}}))
    reports = [trainer.step().row()["policies"] for _ in range(3)][-1]
    # Every value target is at least 1, and a critic that gets no gradient stays near 0.
    assert reports["a"]["vf_loss"] == pytest.approx(0.25)
    values = {
        n: add_advantages(trainer, n, r).columns["vf_preds"] for n, r in sample(trainer).items()
    }
    assert abs(values["a"]).max() < 0.1 and values["b"].min() > 1


def test_the_kl_coefficient_adapts_towards_kl_target(build):
    targets = {"a": 1e-12, "b": 1e3}
    trainer = build(steady(**{n: {"training": {"kl_target": t}} for n, t in targets.items()}))
    reports = [trainer.step().row()["policies"] for _ in range(3)]
    assert [each["a"]["kl_coeff"] for each in reports] == pytest.approx([0.2, 0.3, 0.45])
    assert [each["b"]["kl_coeff"] for each in reports] == pytest.approx([0.2, 0.1, 0.05])


def test_schedules_follow_environment_steps(build):
    training = {"lr": [[0, 0.01], [200, 0]], "entropy_coeff": [[0, 0], [400, 1]]}
    trainer = build(steady(a={"training": training}))
    reports = [trainer.step().row()["policies"]["a"] for _ in range(2)]
    assert [(each["lr"], each["entropy_coeff"]) for each in reports] == [(0.01, 0), (0.005, 0.25)]
    before = trainer.learners["a"].get_weights("a")
    trainer.step()
    assert distance(before, trainer.learners["a"].get_weights("a")) == 0


def test_the_target_network_moves_by_tau_when_it_is_due(build, framework):
    trainer = build(steady("APPO", {"training": {"tau": 0.25, "target_network_update_freq": 2}}))

    def flat(part):
        return np.concatenate(
            [a.ravel() for a in trainer.learners["a"].get_state("a")[part].values()]
        )

    start = flat("weights")
    trainer.step()
    np.testing.assert_array_equal(flat("target"), start)
    trainer.step()
    np.testing.assert_allclose(flat("target"), 0.75 * start + 0.25 * flat("weights"), atol=1e-6)


def test_returns_infos_and_evaluation_are_reported(build):
    trainer = build(steady(evaluation={"every": 2, "episodes": 5}), envs_per_runner=3)
    first, second = trainer.step().row(), trainer.step().row()
    assert (first["env_steps"], second["env_steps"]) == (100, 200)
    assert (first["return_mean"], first["policies"]["a"]["return_mean"]) == (16, 8)
    assert first["info"] == {"steps": pytest.approx(2.5, abs=0.05)}
    assert first["learner_device"] == "cpu"
    assert "evaluation" not in first
    assert (second["evaluation"]["episodes"], second["evaluation"]["return_mean"]) == (5, 16)


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_complete_episodes_are_never_cut(build, framework, sampler):
    config = steady(rllib={"env_runners": {"batch_mode": "complete_episodes"}})
    config["training"]["train_batch_size"] = 10
    trainer = build(config, sampler=sampler)
    assert [trainer.step().row()["env_steps"] for _ in range(2)] == [12, 24]


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_rollout_fragment_length_cuts_trajectories(build, framework, sampler):
    config = steady(rllib={"env_runners": {"rollout_fragment_length": 2}})
    ends = sample(build(config, sampler=sampler), 8)["a"].columns["truncateds"]
    assert ends.tolist() == [False, True] * 8


def test_the_model_runs_eagerly_when_asked(build, framework):
    if framework != "tensorflow":
        pytest.skip("PyTorch is always eager")
    traced, eager = (
        build(steady(rllib={"framework": {"eager_tracing": t}})) for t in (True, False)
    )
    losses = [each.step().row()["policies"]["a"]["total_loss"] for each in (traced, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_a_checkpoint_carries_all_that_was_learned(build, framework, tmp_path, algorithm):
    config = steady(algorithm, source="Noisy")
    config["env"]["normalize"] = True
    trainer = build(config, eager=True)
    trainer.step()
    trainer.step()
    checkpoint.write(trainer.snapshot(), tmp_path)
    stored = checkpoint.read(tmp_path)
    moments = stored.policies["a"]["normalizer"]
    assert moments["mean"][0] == pytest.approx(100, abs=1)
    assert np.sqrt(moments["squares"][0] / moments["count"]) == pytest.approx(5, abs=0.5)

    other = build(config, seed=1, envs_per_runner=2, eager=True)
    other.load_snapshot(stored)
    np.testing.assert_equal(vars(other.snapshot()), vars(trainer.snapshot()))
    assert np.abs(sample(other)["a"].columns["obs"]).max() < 5
    result = other.step().row()
    assert (other.iteration, result["env_steps"]) == (3, 300)


def test_one_seed_gives_one_result(build):
    config = steady(source="Noisy")
    trainers = [build(config, seed=seed) for seed in (3, 3, 4)]
    losses = [
        [each.step().row() for _ in range(2)][-1]["policies"]["b"]["total_loss"]
        for each in trainers
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("in_rllib", [False, True])
@pytest.mark.ray
def test_a_runner_that_hangs_fails_the_trial_at_the_limit_and_is_ended(build, in_rllib):
    config = steady(rllib={"env_runners": {"sample_timeout_s": 1}})
    config["env"] = {"source": case("tasks.py:Faulty"), "args": {"fault": "hang"}}
    trainer = build(config, env_runners=1, in_rllib=in_rllib)
    with pytest.raises(TrialError, match="A runner took over 1 s"):
        trainer.step()
    runner = trainer.runners.pool.live[1]
    trainer.close()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(runner.ping.remote(), timeout=30)
    assert not in_rllib or trainer.algorithm.env_runner_group.num_remote_env_runners() == 0


def test_a_loss_that_is_no_number_names_the_policy(build, framework):
    trainer = build(steady("APPO", b={"training": {"vf_loss_coeff": 1e39}}))
    with pytest.raises(TrialError, match=r"loss of policy b is (nan|inf) in iteration 1"):
        trainer.step()
