"""PyTorch's learner on a pretend GPU, and on a real one where there is one."""

from unittest import mock

import numpy as np
import pytest

from harness import TrialError
from harness.plan.trial import FastPaths
from harness.runs import checkpoint
from tests.placement.models import (
    MODELS,
    ONLY_TORCH,
    config_of,
    with_algorithms,
    with_custom,
)

pytestmark = ONLY_TORCH


def devices(trainer):
    """Of every weight, buffer, target weight and optimiser state."""
    found = set()
    for learner in trainer.learners.values():
        network = learner.network
        for module in (
            getattr(network, part) for part in ("module", "target") if hasattr(network, part)
        ):
            found |= {str(each.device) for each in (*module.parameters(), *module.buffers())}
        found |= {str(each.device) for each in network.state.values()}
    return found


@with_algorithms(MODELS)
@pytest.mark.ray
def test_training_and_restoring_stay_on_the_gpu(build, gpu, tmp_path, model, algorithm):
    config = config_of(model, algorithm, "torch") | {"evaluation": {"every": 1, "episodes": 1}}
    trainer = build(config, gpus=1, in_rllib=True)
    assert trainer.step().row()["learner_device"] == "gpu:0"
    assert devices(trainer) == {"cuda:0"}

    checkpoint.write(trainer.snapshot(), tmp_path)
    for gpus, device in ((1, "cuda:0"), (0, "cpu")):
        restored = build(config, seed=1, gpus=gpus, paths=FastPaths())
        restored.load_snapshot(checkpoint.read(tmp_path))
        np.testing.assert_equal(restored.snapshot().policies, trainer.snapshot().policies)
        assert restored.step().row()["env_steps"] == 80
        assert devices(restored) == {device}


@pytest.mark.parametrize("plan", [{"sampler": "rllib"}, {"env_runners": 1}], ids=str)
@pytest.mark.ray
def test_other_ways_of_sampling_feed_the_gpu(build, gpu, plan):
    trainer = build(config_of("custom recurrent", "APPO", "torch"), gpus=1, **plan)
    assert [trainer.step().row()["learner_device"] for _ in range(2)] == ["gpu:0"] * 2


def waits_per_step(build, gpu, config, paths=None):
    counts = []
    for epochs in (4, 6):
        config["training"] |= {"num_epochs": epochs, "minibatch_size": 90}
        trainer = build(config, gpus=1, paths=paths)
        trainer.step()
        with gpu.counting_waits() as waits:
            steps = next(iter(trainer.step().row()["policies"].values()))["gradient_steps"]
        counts.append((len(waits), steps))
    (few, fewer_steps), (many, more_steps) = counts
    return (many - few) / (more_steps - fewer_steps)


# The custom recurrent module brings its own distribution, whose KL does wait.
@with_algorithms(each for each in MODELS if each != "custom recurrent")
def test_a_gradient_step_never_waits_for_the_gpu(build, gpu, model, algorithm):
    assert waits_per_step(build, gpu, config_of(model, algorithm, "torch")) == 0


@pytest.mark.parametrize("policies", ["shared", "per_agent"])
@pytest.mark.parametrize("model", ["dense", "convolution", "masked lstm"])
def test_nor_does_one_on_the_fast_paths(build, gpu, model, policies):
    config = config_of(model, "PPO", "torch") | {"policies": policies}
    assert waits_per_step(build, gpu, config, "planned") == 0


def test_a_planted_wait_is_counted(build, gpu):
    assert waits_per_step(build, gpu, with_custom("torch_misplaced.py:WaitsAtEachStep")) == 1


@pytest.mark.parametrize(
    ("module", "error"),
    [
        ("MakesACpuTensor", "two devices|same device"),
        ("KeepsAPlainTensor", "two devices|same device"),
        ("CallsNumpy", "can't convert cuda:0"),
        ("LearnsInEvalMode", "training mode"),
    ],
)
def test_a_planted_fault_fails_on_the_gpu_alone(build, gpu, module, error):
    config = with_custom(f"torch_misplaced.py:{module}")
    assert build(config).step().row()["learner_device"] == "cpu"
    with pytest.raises((RuntimeError, TypeError), match=error):
        build(config, gpus=1).step().row()


def test_an_optimiser_state_that_is_planted_on_the_cpu_is_found(build, gpu):
    trainer = build(config_of("dense", "PPO", "torch"), gpus=1)
    state = trainer.learners["shared"].network.state
    state["means"] = state["means"].cpu()
    assert devices(trainer) == {"cuda:0", "cpu"}


@pytest.mark.ray
def test_a_learner_that_rllib_leaves_on_the_cpu_is_refused(build, gpu):
    from ray.rllib.core.learner.torch import torch_learner

    with (
        mock.patch.object(torch_learner, "get_device", return_value="cpu"),
        pytest.raises(TrialError, match="weights are on the CPU"),
    ):
        build(config_of("dense", "PPO", "torch"), gpus=1, in_rllib=True)


def test_a_custom_modules_target_has_its_recurrent_weights_in_one_block_for_cudnn(build):
    import torch

    with mock.patch.object(torch.nn.RNNBase, "flatten_parameters", autospec=True) as flatten:
        trainer = build(config_of("custom recurrent", "APPO", "torch"))
    layers = trainer.learners["shared"].network.target.modules()
    (target,) = (each for each in layers if isinstance(each, torch.nn.RNNBase))
    assert any(call.args[0] is target for call in flatten.call_args_list)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_built_in_lstm_is_the_fused_one_in_float32_and_in_one_block(build, precision):
    import torch

    config = config_of("masked lstm", "PPO", "torch")
    config["training"]["precision"], config["resources"] = precision, {"fast_paths": False}
    with mock.patch.object(torch, "lstm", wraps=torch.lstm) as fused:
        build(config).step()
    rows, _, weights, *_ = fused.call_args.args
    assert {each.dtype for each in (rows, *weights)} == {torch.float32}
    sizes = [each.numel() for each in weights]
    assert [each.storage_offset() for each in weights] == [0, *np.cumsum(sizes)[:-1]]
    assert weights[0].untyped_storage().nbytes() == 4 * sum(sizes)
