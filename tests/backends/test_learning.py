"""Each combination learns: its return passes a mark that chance is far from."""

import numpy as np
import pytest

from tests.backends.support import LSTM, only_on, relay, settings, train_until
from tests.support import case

TEAMS = {"a": {"agents": "a_*"}, "b": {"agents": "b_*"}}


@pytest.mark.parametrize(
    ("algorithm", "memory", "sampler"),
    [
        ("PPO", False, "rllib"),
        ("PPO", True, "columnar"),
        ("APPO", False, "columnar"),
        ("APPO", True, "columnar"),
    ],
)
def test_two_teams_learn(build, algorithm, memory, sampler):
    config = settings("tasks.py:Recall", algorithm, {"hide": memory}, LSTM if memory else {})
    config["training"]["use_kl_loss"] = True
    trainer = build(config | {"policies": TEAMS}, sampler=sampler, envs_per_runner=4)
    result = train_until(trainer, 3.6)
    assert all(policy["return_mean"] > 1.4 for policy in result["policies"].values())
    assert result["agent_steps_trained"] == result["agent_steps"] == 4 * result["env_steps"]


def test_the_lstm_task_cannot_be_learnt_without_memory(build):
    trainer = build(settings("tasks.py:Recall"), envs_per_runner=4)
    assert np.mean([trainer.step().row()["return_mean"] for _ in range(30)][-10:]) < 2.3


@pytest.mark.ray
def test_appo_learns_from_a_remote_runner_that_samples_ahead(build):
    config = settings("tasks.py:Recall", "APPO", model=LSTM)
    trainer = build(config, env_runners=1, envs_per_runner=4)
    result = train_until(trainer, 3.6)
    assert result["agent_steps_trained"] == 4 * result["env_steps"] == 480 * trainer.iteration


@pytest.mark.parametrize(
    ("algorithm", "sampler", "free"), [("PPO", "rllib", False), ("APPO", "columnar", True)]
)
def test_a_dict_of_box_and_discrete_actions(build, algorithm, sampler, free):
    config = settings("tasks.py:Dials", algorithm, model={"free_log_std": free}, lr=0.02)
    assert (
        train_until(build(config, sampler=sampler, envs_per_runner=12), 7)["episode_len_mean"] == 1
    )


@pytest.mark.ray
def test_rllibs_sampler_draws_such_actions_with_their_probabilities(build, framework):
    config = settings("tasks.py:Dials", lr=0.0, train_batch_size=24)
    stats = build(config, sampler="rllib").step().row()["policies"]["shared"]
    assert stats["approx_kl"] == pytest.approx(0, abs=1e-5)


def test_an_image_beside_other_fields_gets_convolutions(build):
    # With tanh, some seeds learn only one of the two answers.
    config = settings("tasks.py:Spot", model={"fcnet_activation": "elu"}, lr=0.003)
    trainer = build(config, envs_per_runner=4)
    train_until(trainer, 3.7)
    assert (
        sum(array.ndim == 4 for array in trainer.learners["shared"].get_weights("shared").values())
        == 2
    )


def test_an_old_style_environment_trains_as_it_stands(build):
    # The station is paid for 18 steps: 4.5 at random.
    trainer = build(relay(), envs_per_runner=10)
    for _ in range(8):
        result = trainer.step().row()
    assert result["policies"]["bs"]["return_mean"] > 12


def moving_mean_of(trainer):
    (found,) = (
        v
        for v in trainer.learners["bs"].network.models["weights"].variables()
        if "moving_mean" in v.name
    )
    return np.abs(found.numpy()).max()


def test_an_old_style_model_trains_and_its_batch_norm_moves(build, framework):
    only_on(framework, "tensorflow")
    trainer = build(relay(custom=case("old_style_model.py:Normalised")), envs_per_runner=10)
    assert moving_mean_of(trainer) == 0
    for _ in range(14):
        result = trainer.step().row()
    assert moving_mean_of(trainer) > 0.2 and result["policies"]["bs"]["return_mean"] > 9


def test_its_batch_norm_moves_inside_an_lstm_too(build, framework):
    only_on(framework, "tensorflow")
    config = relay(custom=case("old_style_model.py:Normalised"), **LSTM) | {"algorithm": "APPO"}
    config["training"] |= {"train_batch_size": 8, "num_epochs": 1}
    (trainer := build(config, eager=True)).step().row()
    assert moving_mean_of(trainer) > 0


def test_a_keras_model_can_read_fields_and_the_training_flag(build, framework):
    only_on(framework, "tensorflow")
    custom = {"custom": case("tensorflow_code.py:ByField"), "custom_model_config": {"width": 12}}
    trainer = build(relay(**custom), envs_per_runner=10)
    for _ in range(20):
        result = trainer.step().row()
    model = trainer.learners["ac"].network.models["weights"]
    assert model.hidden.units == 12
    # Lists have 0 to 4 items, so the moving mean is on its way to 2.
    assert 0.8 < model.norm.moving_mean.numpy()[0] < 2.2
    assert result["policies"]["bs"]["return_mean"] > 12


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
@pytest.mark.parametrize(("module", "hide"), [("Plain", False), ("Remembering", True)])
def test_a_custom_rl_module_learns(build, framework, algorithm, module, hide):
    only_on(framework, "torch")
    custom = {"custom": case(f"torch_code.py:{module}"), "custom_model_config": {"width": 12}}
    trainer = build(
        settings("tasks.py:Recall", algorithm, {"hide": hide}, custom), envs_per_runner=4
    )
    train_until(trainer, 3.6)
    assert trainer.learners["shared"].get_weights("shared")["vf.weight"].shape == (1, 12)
