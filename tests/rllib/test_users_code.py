"""Users' callbacks, connectors and models work through RLlib's Algorithm and runners."""

import numpy as np
import pytest

from tests.backends.support import add_advantages, only_on, sample, settings
from tests.support import case

pytestmark = pytest.mark.ray


def steady(algorithm="PPO", model=None, **rllib):
    """Four steps that pay 1 each, and then a truncation."""
    return settings("tasks.py:Steady", algorithm, model=model, gamma=0.5) | {"rllib": rllib}


def with_callbacks(name, algorithm="PPO"):
    return steady(algorithm, callbacks={"callbacks_class": case(f"callbacks.py:{name}")})


def first_value_targets(trainer):
    rollout = add_advantages(trainer, "shared", sample(trainer, 120)["shared"])
    return rollout.columns["value_targets"][:4].tolist()


def test_callbacks_see_results_and_episodes(build, framework):
    assert build(with_callbacks("PerIteration")).algorithm.train()["doubled"] == 240
    algorithm = build(with_callbacks("PerEpisode"), sampler="rllib").algorithm
    assert algorithm.train()["callbacks"] == {"answer": 42}


def test_a_callback_reaches_the_weights_that_are_trained(build, framework):
    trainer = build(with_callbacks("ZeroWeights"))
    trainer.algorithm.train()
    assert not any(each.any() for each in trainer.learners["shared"].get_weights("shared").values())


def test_a_policy_shows_the_learners_state_and_can_be_saved(build, framework, tmp_path):
    only_on(framework, "tensorflow")
    config = with_callbacks("CopiesState", "APPO")
    config["training"] |= {"use_kl_loss": True, "kl_coeff": 0.75, "entropy_coeff": 0.25}
    trainer = build(config)
    seen = trainer.algorithm.train()["seen"]
    bias = trainer.learners["shared"].network.models["weights"].variables()[-1].numpy()[0]
    assert bias > 0.9
    assert seen == {
        "optimizer steps": 8,
        "kl_coeff": 0.75,
        "entropy_coeff": 0.25,
        "tau": 1,
        "target": bias,
    }
    trainer.algorithm.save(str(tmp_path / "saved"))
    assert (tmp_path / "saved/policies/shared").is_dir()


def test_a_resumed_algorithm_counts_on(build, framework):
    first, second = (build(steady(), in_rllib=True).algorithm for _ in range(2))
    first.train()
    second.load_snapshot(first.snapshot())
    assert second.train()["training_iteration"] == second.snapshot().iteration == 2


def test_rewards_that_the_users_code_changes_are_learned_from(build, framework):
    config = with_callbacks("DoubleRewards")
    if framework == "torch":
        config = steady(training={"learner_connector": case("torch_code.py:double_rewards")})
    targets = first_value_targets(build(config, sampler="rllib"))
    assert targets == pytest.approx([3.75, 3.5, 3, 2], abs=0.03)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_advantages_that_a_callback_writes_are_kept(build, framework, algorithm):
    only_on(framework, "tensorflow")
    config = with_callbacks("OwnAdvantages", algorithm)
    targets = first_value_targets(build(config, sampler="rllib"))
    assert targets == pytest.approx([8.125, 14.25, 26.5, 51], abs=1e-3)


def test_advantages_that_a_learner_connector_writes_are_kept(build, framework):
    only_on(framework, "torch")
    config = steady(training={"learner_connector": case("torch_code.py:own_advantages")})
    assert first_value_targets(build(config, sampler="rllib")) == [0, 1, 2, 3]


def test_a_models_view_requirements_reach_the_bootstrap_value(build, framework):
    only_on(framework, "tensorflow")
    config = steady(model={"custom": case("tensorflow_code.py:ValuesLastReward")})
    trainer = build(config, sampler="rllib")
    assert first_value_targets(trainer) == pytest.approx([2.5, 3, 4, 6])
    assert trainer.step().row()["agent_steps_trained"] == 480


def test_a_connector_changes_what_the_policy_sees(build, framework):
    only_on(framework, "torch")
    connector = {"env_to_module_connector": case("torch_code.py:append_seven")}
    trainer = build(steady(env_runners=connector), sampler="rllib")
    assert trainer.step().row()["agent_steps_trained"] == 480
    rollout = sample(trainer, 8)["shared"]
    assert rollout.columns["obs"].tolist() == [[1, 7]] * 32
    assert rollout.final_inputs["obs"].tolist() == [[1, 7]] * 8


def test_a_modules_own_target_network_is_used_and_stays_with_the_learner(build, framework):
    only_on(framework, "torch")
    model = {"custom": case("torch_code.py:WithOwnTarget"), "custom_model_config": {"width": 4}}
    trainer = build(settings("tasks.py:Recall", "APPO", model=model), in_rllib=True)
    for is_due in (False, True):
        trainer.step()
        state = trainer.learners["shared"].get_state("shared")
        assert np.array_equal(state["target"]["1.weight"], state["weights"]["pi.weight"]) == is_due
    assert not [key for key in state["weights"] if "old" in key]
