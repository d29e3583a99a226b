"""`training.precision: bfloat16`."""

import numpy as np
import pytest

from harness import ConfigError, load_policy
from tests.backends.support import add_advantages, only_on, sample, scrambled, settings, train_until
from tests.placement.models import BUILT_IN, config_of


def in_bfloat16(config):
    return config | {"training": config["training"] | {"precision": "bfloat16"}}


@pytest.mark.parametrize("model", ["continuous", "convolution", [*BUILT_IN][-1]])
def test_values_are_near_those_of_float32_and_the_weights_stay_float32(build, framework, model):
    config = config_of(model, "APPO", framework)
    plain, mixed = (scrambled(build(each, eager=True)) for each in (config, in_bfloat16(config)))
    rollout = sample(plain)["shared"]
    exact, near = (add_advantages(e, "shared", rollout).columns["vf_preds"] for e in (plain, mixed))
    assert 1e-5 < np.linalg.norm(near - exact) / np.linalg.norm(exact) < 0.05
    assert np.isfinite(mixed.step().row()["policies"]["shared"]["total_loss"])
    assert {
        each.dtype.name for each in mixed.learners["shared"].get_weights("shared").values()
    } == {"float32"}


def test_it_learns_and_its_policy_loads(build, save):
    config = in_bfloat16(settings("tasks.py:Recall", model={"rnn": "gru", "lstm_cell_size": 16}))
    train_until(trainer := build(config, paths="planned", envs_per_runner=4), 3.5)
    assert not trainer.spec.paths.learning_in_onnx
    assert load_policy(save(trainer)).act({"a_0": np.array([1, -1])})["a_0"].shape == (2,)


def test_a_custom_model_takes_it_on_pytorch_and_is_told_how_on_tensorflow(build, framework):
    config = in_bfloat16(config_of("custom", "PPO", framework))
    if framework == "torch":
        assert build(config).step().row()["env_steps"] == 40
    else:
        with pytest.raises(ConfigError, match="mixed_bfloat16"):
            build(config)


def test_a_custom_modules_recurrent_layer_stays_in_float32(build, framework):
    only_on(framework, "torch")
    import torch

    trainer, seen = build(in_bfloat16(config_of("custom recurrent", "PPO", framework))), set()
    for layer in trainer.learners["shared"].network.module.modules():
        if isinstance(layer, torch.nn.RNNBase | torch.nn.Linear):
            kind = isinstance(layer, torch.nn.RNNBase)
            layer.register_forward_hook(lambda *call, kind=kind: seen.add((kind, call[2][0].dtype)))
    trainer.step()
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}
