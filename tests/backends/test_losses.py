"""Our losses give the values and gradients of RLlib's, on the same off-policy batch."""

import numpy as np
import pytest

from harness import backends
from harness.learning.losses import Coefficients
from tests.backends import rllib_losses
from tests.backends.support import add_advantages, only_on, sample, scrambled, settings, updated
from tests.support import case, warned

COEFFICIENTS = Coefficients(lr=0.0, entropy=0.3, kl=0.7)
TRAINING = {"clip_param": 0.2, "vf_loss_coeff": 0.6, "use_kl_loss": True, "gamma": 0.8}
TRAINING |= {"minibatch_size": None, "num_epochs": 1, "grad_clip": None}
OWN = {
    "PPO": {"vf_clip_param": 1.5, "lambda": 0.7},
    "APPO": {"vtrace_clip_rho_threshold": 1.3, "vtrace_clip_pg_rho_threshold": 0.9},
}
RECURRENT = {"rnn": "lstm", "lstm_cell_size": 3}
CASES = {
    "discrete": ({"actions": "discrete"}, {}),
    "discrete, masked, recurrent": ({"actions": "discrete", "masked": True}, RECURRENT),
    "multi-discrete, masked": ({"actions": "multi_discrete", "masked": True}, {}),
    "box, recurrent": ({"actions": "box"}, RECURRENT | {"vf_share_layers": True}),
    "box with a free deviation": ({"actions": "box"}, {"free_log_std": True}),
    "mixed, masked": ({"actions": "mixed", "masked": True}, {}),
}


def update(learner, rollout):
    """The statistics and gradients of one gradient step on the whole rollout."""
    stats = updated(learner, "shared", rollout, COEFFICIENTS)
    # After its first step, Adam's first moment is a tenth of the gradient.
    state = learner.get_state("shared")["optimizer"]
    return stats, [10 * each for key, each in state.items() if key.startswith("means")]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_value_and_gradient_equal_rllibs(build, framework, algorithm, name):
    args, model = CASES[name]
    config = settings("tasks.py:Varied", algorithm, args, {"fcnet_hiddens": [4]} | model)
    config["training"] |= TRAINING | OWN[algorithm]
    # RLlib's V-trace is right only for episodes that terminate, each within one sequence.
    config["rllib"]["env_runners"] = {"batch_mode": "complete_episodes"}
    trainer = scrambled(build(config, eager=True))
    rollout = sample(trainer, 30)["shared"]
    scrambled(trainer, seed=1)
    if algorithm == "APPO":
        scrambled(trainer, seed=2, part="target")
    rollout = add_advantages(trainer, "shared", rollout)

    lengths = np.diff(np.flatnonzero(rollout.columns["terminateds"]), prepend=-1)[:, None]
    time = np.arange(lengths.max())
    rows = lengths.cumsum(axis=0) - lengths + np.minimum(time, lengths - 1)
    assert not (time < lengths).all()
    # The same network in the framework, in ONNX Runtime, and as RLlib's model.
    own, in_onnx = trainer.learners["shared"], build(config, paths="planned").learners["shared"]
    for_rllib, _ = backends.backend_of(trainer.spec).build_custom_policy(trainer.spec, "shared")
    for learner in (in_onnx, for_rllib):
        learner.set_state("shared", own.get_state("shared"))
    training = trainer.spec.experiment.settings_of("shared").training
    expected_stats, expected_gradients = getattr(rllib_losses, f"on_{framework}")(
        for_rllib,
        trainer.spec.layout.policies["shared"].actions,
        {key: values[rows] for key, values in rollout.columns.items()},
        time < lengths,
        rollout.states,
        algorithm,
        training,
        COEFFICIENTS,
    )
    for learner in (for_rllib, in_onnx, own):
        stats, gradients = update(learner, rollout)
        found = list(stats.values())[: len(expected_stats)]
        assert found == pytest.approx(expected_stats, rel=1e-4, abs=1e-5)
        for found, expected in zip(gradients, expected_gradients, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-5)

    # The batch reaches both sides of every clip, or the comparison would show little.
    columns = rollout.columns
    assert stats["kl"] > 0.01
    if algorithm == "APPO":
        rhos = np.exp(columns["target_action_logp"] - columns["action_logp"])
        assert rhos.min() < 0.9 and rhos.max() > 1.3
    else:
        errors = (columns["vf_preds"] - columns["value_targets"]) ** 2
        assert errors.min() < 1.5 < errors.max()
        assert stats["vf_clip_fraction"] == pytest.approx(np.mean(errors > 1.5))


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
@pytest.mark.parametrize("log_std", [200, -200])
def test_a_runaway_log_standard_deviation_is_clamped(build, framework, algorithm, log_std):
    config = settings(
        "tasks.py:Varied", algorithm, {"actions": "box"}, {"free_log_std": True}, lr=0.0
    )
    trainer = build(config, eager=True, envs_per_runner=10)
    state = trainer.learners["shared"].get_state("shared")
    key = "log_std/bias"
    trainer.learners["shared"].set_state(
        "shared", {"weights": state["weights"] | {key: np.full(2, log_std, "f")}}
    )
    entropy = 2 * (np.sign(log_std) * 20 + 0.5 * np.log(2 * np.pi * np.e))
    assert trainer.step().row()["policies"]["shared"]["entropy"] == pytest.approx(entropy, rel=1e-5)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
@pytest.mark.parametrize("module", ["Regularised", "RegularisedRecurrent"])
def test_dropout_and_batch_norm_leave_the_first_ratio_at_one(build, framework, algorithm, module):
    only_on(framework, "torch")
    model = {"custom": case(f"torch_code.py:{module}"), "custom_model_config": {"width": 8}}
    config = settings(
        "tasks.py:Varied", algorithm, {"actions": "multi_discrete"}, model, **TRAINING
    )
    if algorithm == "APPO":
        config["training"]["target_network_update_freq"] = 1
    trainer = build(config)
    results = [trainer.step().row() for _ in range(3)]
    assert [abs(each["policies"]["shared"]["kl"]) < 1e-6 for each in results] == [True] * 3
    assert warned(results[0], "dropout in the model of policy shared is switched off")
    assert (
        np.abs(trainer.learners["shared"].get_weights("shared")["body.1.running_mean"]).max() > 0.01
    )

    # With an advantage of 1 on every row, the policy loss is minus the mean ratio, clipped above.
    rollout = add_advantages(trainer, "shared", sample(trainer)["shared"])
    stats, _ = update(
        trainer.learners["shared"], rollout.with_columns({"advantages": np.ones(len(rollout), "f")})
    )
    assert stats["policy_loss"] == pytest.approx(-1, abs=1e-5)


def test_the_measures_of_an_update_come_from_its_probability_ratios(build, framework):
    trainer = build(settings("tasks.py:Varied", clip_param=0.2, num_epochs=1))
    rollout = add_advantages(trainer, "shared", sample(trainer, 30)["shared"])
    ratios = np.resize(np.float32([1, 1.1, 2, 0.5]), len(rollout))
    logp = rollout.columns["action_logp"] - np.log(ratios)
    stats, _ = update(trainer.learners["shared"], rollout.with_columns({"action_logp": logp}))
    assert stats["clip_fraction"] == pytest.approx(0.5)
    assert stats["approx_kl"] == pytest.approx((0.1 + 1 - 0.5 - np.log(1.1)) / 4, abs=1e-4)
