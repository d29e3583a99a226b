"""Settings really take effect, for each policy and alike on both frameworks."""

import numpy as np
import pytest

from harness.errors import TrialError
from harness.runs import checkpoint
from tests.support import case


def steady(algorithm="PPO", a=None, b=None, source="Steady", **more):
    return {
        "algorithm": algorithm,
        "env": {"source": case(f"tasks.py:{source}")},
        "policies": {"a": {"agents": "a_*", **(a or {})}, "b": {"agents": "b_*", **(b or {})}},
        "model": {"fcnet_hiddens": [8]},
        "training": {"train_batch_size": 100, "minibatch_size": 50, "num_epochs": 2, "lr": 0.02},
    } | more


def sample(trainer, steps=8):
    return trainer.env_runner.collect(steps, trainer.policy_weights()).columns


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
    trainer = build(config, sampler=sampler)
    for _ in range(20):
        trainer.train()
    values = {name: each.rows["vf_preds"].mean() for name, each in sample(trainer).items()}
    assert values == pytest.approx({"a": 2, "b": 5}, rel=0.05)


def test_models_and_updates_follow_each_policys_block(build):
    a = {"model": {"fcnet_hiddens": [5, 3], "vf_share_layers": True}}
    a["training"] = {"num_epochs": 3, "minibatch_size": 1000, "lr": 1e-3}
    trainer = build(steady(a=a))
    before = {name: learner.weights() for name, learner in trainer.learners.items()}
    reports = trainer.train()["policies"]
    sizes = {name: sum(array.size for array in each.values()) for name, each in before.items()}
    assert sizes == {"a": (5 + 5) + (15 + 3) + (6 + 2) + (3 + 1), "b": 2 * (8 + 8) + 18 + 9}
    assert [reports[name]["gradient_steps"] for name in "ab"] == [3, 8]
    # While a gradient keeps its sign, each of Adam's steps is as long as the learning rate.
    assert distance(before["a"], trainer.learners["a"].weights()) == pytest.approx(3e-3, rel=0.02)


def test_a_frozen_policy_acts_and_stays_as_it_is(build):
    trainer = build(steady(a={"trainable": False}))
    before = trainer.policy_weights().weights
    result = trainer.train()
    after = trainer.policy_weights().weights
    assert distance(before["a"], after["a"]) == 0 < distance(before["b"], after["b"])
    assert (result["agent_steps"], result["agent_steps_trained"]) == (400, 200)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_grad_clip_and_the_loss_weights_reach_the_loss(build, algorithm):
    weights = {"vf_loss_coeff": 0.25, "entropy_coeff": 0.5, "use_kl_loss": True, "kl_coeff": 3}
    trainer = build(steady(algorithm, {"training": {"grad_clip": 1e-13}}, {"training": weights}))
    before = trainer.learners["a"].weights()
    b = trainer.train()["policies"]["b"]
    # Far below Adam's epsilon, the step shrinks with the gradient.
    assert distance(before, trainer.learners["a"].weights()) < 1e-5
    parts = b["policy_loss"] + 0.25 * b["vf_loss"] - 0.5 * b["entropy"] + 3 * b["kl"]
    assert b["total_loss"] == pytest.approx(parts, abs=1e-4)
    assert b["kl"] > 0


def test_schedules_follow_environment_steps(build):
    training = {"lr": [[0, 0.01], [200, 0]], "entropy_coeff": [[0, 0], [400, 1]]}
    trainer = build(steady(a={"training": training}))
    reports = [trainer.train()["policies"]["a"] for _ in range(2)]
    assert [(each["lr"], each["entropy_coeff"]) for each in reports] == [(0.01, 0), (0.005, 0.25)]
    before = trainer.learners["a"].weights()
    trainer.train()
    assert distance(before, trainer.learners["a"].weights()) == 0


def test_the_target_network_moves_by_tau_when_it_is_due(build):
    trainer = build(steady("APPO", {"training": {"tau": 0.25, "target_network_update_freq": 2}}))

    def flat(part):
        return np.concatenate([a.ravel() for a in trainer.learners["a"].export()[part].values()])

    start = flat("weights")
    trainer.train()
    np.testing.assert_array_equal(flat("target"), start)
    trainer.train()
    np.testing.assert_allclose(flat("target"), 0.75 * start + 0.25 * flat("weights"), atol=1e-6)


def test_returns_infos_and_evaluation_are_reported(build):
    trainer = build(steady(evaluation={"every": 2, "episodes": 5}), envs_per_runner=3)
    first, second = trainer.train(), trainer.train()
    assert (first["env_steps"], second["env_steps"]) == (100, 200)
    assert (first["return_mean"], first["policies"]["a"]["return_mean"]) == (16, 8)
    assert first["info"] == {"steps": pytest.approx(2.5, abs=0.05)}
    assert first["learner_device"] == "cpu"
    assert "evaluation" not in first
    assert (second["evaluation"]["episodes"], second["evaluation"]["return_mean"]) == (5, 16)


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_complete_episodes_are_never_cut(build, sampler):
    config = steady(rllib={"env_runners": {"batch_mode": "complete_episodes"}})
    config["training"]["train_batch_size"] = 10
    trainer = build(config, sampler=sampler)
    assert [trainer.train()["env_steps"] for _ in range(2)] == [12, 24]


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_rollout_fragment_length_cuts_trajectories(build, sampler):
    config = steady(rllib={"env_runners": {"rollout_fragment_length": 2}})
    ends = sample(build(config, sampler=sampler))["a"].rows["trajectory_ends"]
    assert ends.tolist() == [False, True] * 8


def test_callbacks_see_results_and_episodes(build):
    def callbacks(name):
        return steady(rllib={"callbacks": {"callbacks_class": case(f"callbacks.py:{name}")}})

    assert build(callbacks("PerIteration")).train()["doubled"] == 200
    assert build(callbacks("PerEpisode"), sampler="rllib").train()["callbacks"] == {"answer": 42}


def test_a_connector_changes_what_the_policy_sees(build, framework):
    if framework != "torch":
        pytest.skip("connectors belong to the RLModule stack")
    rllib = {"env_runners": {"env_to_module_connector": case("torch_code.py:append_seven")}}
    trainer = build(steady(rllib=rllib), sampler="rllib")
    assert trainer.train()["agent_steps_trained"] == 400
    assert sample(trainer)["a"].rows["obs"].tolist() == [[1, 7]] * 16


def test_the_model_runs_eagerly_when_asked(build, framework):
    if framework != "tensorflow":
        pytest.skip("PyTorch is always eager")
    traced, eager = (
        build(steady(rllib={"framework": {"eager_tracing": t}})) for t in (True, False)
    )
    losses = [each.train()["policies"]["a"]["total_loss"] for each in (traced, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_a_checkpoint_carries_all_that_was_learned(build, tmp_path, algorithm):
    config = steady(algorithm, source="Noisy")
    config["env"]["normalize"] = True
    trainer = build(config)
    trainer.train()
    trainer.train()
    checkpoint.write(trainer.snapshot(), tmp_path)
    stored = checkpoint.read(tmp_path)
    moments = stored.policies["a"]["normalizer"]
    assert moments["mean"][0] == pytest.approx(100, abs=1)
    assert np.sqrt(moments["squares"][0] / moments["count"]) == pytest.approx(5, abs=0.5)

    other = build(config, seed=1, envs_per_runner=2)
    other.load_snapshot(stored)
    np.testing.assert_equal(vars(other.snapshot()), vars(trainer.snapshot()))
    assert np.abs(sample(other)["a"].rows["obs"]).max() < 5
    result = other.train()
    assert (result["training_iteration"], result["env_steps"]) == (3, 300)


def test_one_seed_gives_one_result(build):
    config = steady(source="Noisy")
    trainers = [build(config, seed=seed) for seed in (3, 3, 4)]
    losses = [
        [each.train() for _ in range(2)][-1]["policies"]["b"]["total_loss"] for each in trainers
    ]
    assert losses[0] == losses[1] != losses[2]


def test_a_runner_that_hangs_fails_the_trial_at_the_limit_and_is_ended(build):
    config = steady(rllib={"env_runners": {"sample_timeout_s": 1}})
    config["env"] = {"source": case("tasks.py:Faulty"), "args": {"fault": "hang"}}
    trainer = build(config, env_runners=1)
    with pytest.raises(TrialError, match="A runner took over 1 s"):
        trainer.train()
    trainer.stop()
    assert trainer.env_runner_group.num_remote_env_runners() == 0


def test_a_loss_that_is_no_number_names_the_policy(build):
    trainer = build(steady("APPO", b={"training": {"vf_loss_coeff": 1e39}}))
    with pytest.raises(TrialError, match=r"loss of policy b is (nan|inf) in iteration 1"):
        trainer.train()


def test_the_quick_tanh_has_tanhs_values_and_gradients(framework):
    if framework != "torch":
        pytest.skip("PyTorch's alone")
    import torch

    from harness.backends.torch.network import _Tanh

    inputs = torch.linspace(-30, 30, 30_000, requires_grad=True)
    outputs = _Tanh()(inputs)
    torch.testing.assert_close(outputs, inputs.tanh(), atol=1e-6, rtol=0)
    (slopes,) = torch.autograd.grad(outputs.sum(), inputs)
    torch.testing.assert_close(slopes, 1 - inputs.tanh() ** 2, atol=1e-6, rtol=0)
