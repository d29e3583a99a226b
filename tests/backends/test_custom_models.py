"""What the learner gives a custom model."""

import pytest

from tests.backends.support import add_advantages, only_on, sample, settings
from tests.support import case, warned


def counting(framework, algorithm="PPO", max_seq_len=2):
    model = {"custom": case(f"{framework}_code.py:Counting"), "max_seq_len": max_seq_len}
    return settings("tasks.py:Steady", algorithm, model=model, gamma=0.5, minibatch_size=7)


@pytest.mark.parametrize(("algorithm", "max_seq_len"), [("PPO", 2), ("PPO", 3), ("APPO", 4)])
def test_the_bootstrap_value_needs_no_longer_sequence(build, framework, algorithm, max_seq_len):
    trainer = build(counting(framework, algorithm, max_seq_len))
    columns = add_advantages(trainer, "shared", sample(trainer, 8)["shared"]).columns
    assert columns["vf_preds"].tolist() == [0, 1, 2, 3] * 8
    # Four rewards of 1, and then a value of 4.
    assert columns["value_targets"].tolist() == pytest.approx([2.125, 2.25, 2.5, 3] * 8)
    assert trainer.step().row()["agent_steps_trained"] == 480


def test_a_keras_model_gets_each_sequences_real_length(build, framework):
    only_on(framework, "tensorflow")
    config = counting(framework, max_seq_len=3) | {"rllib": {"framework": {"eager_tracing": False}}}
    config["training"] |= {"train_batch_size": 4, "minibatch_size": 16, "num_epochs": 1}
    trainer = build(config)
    trainer.step()
    assert (
        sorted(trainer.learners["shared"].network.models["weights"].lengths[-1].numpy())
        == [1] * 4 + [3] * 4
    )


@pytest.mark.parametrize(("module", "reported"), [("DropsOut", "shared"), ("Plain", None)])
def test_dropout_that_is_no_layer_is_reported(build, framework, module, reported):
    only_on(framework, "torch")
    model = {"custom": case(f"torch_code.py:{module}"), "custom_model_config": {"width": 4}}
    text = warned(build(settings("tasks.py:Recall", model=model)).step().row(), "is switched off")
    assert f"of policy {reported} " in text if reported else not text


def test_a_layer_that_is_frozen_in_mid_run_stays_as_it_is(build, framework):
    only_on(framework, "torch")
    model = {"custom": case("torch_code.py:Plain"), "custom_model_config": {"width": 4}}
    (trainer := build(settings("tasks.py:Recall", model=model))).step()
    module = trainer.learners["shared"].network.module
    body, head = module.body[0].requires_grad_(False).weight.clone(), module.pi.weight.clone()
    trainer.step()
    assert module.body[0].weight.equal(body) and not module.pi.weight.equal(head)
