"""PyTorch's learner on a pretend GPU, and on a real one where there is one."""

from unittest import mock

import numpy as np
import pytest

from harness import TrialError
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
        for module in [learner.module, *(learner._target.layers if learner._target else ())]:
            found |= {str(each.device) for each in (*module.parameters(), *module.buffers())}
        found |= {str(each.device) for each in learner._optimizer.state().values()}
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
        restored = build(config, seed=1, gpus=gpus)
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
    states = trainer.learners["shared"]._optimizer._states
    states[0] = states[0][0], tuple(part.cpu() for part in states[0][1])
    assert devices(trainer) == {"cuda:0", "cpu"}


@pytest.mark.ray
def test_a_learner_that_rllib_leaves_on_the_cpu_is_refused(build, gpu):
    from ray.rllib.core.learner.torch import torch_learner

    with (
        mock.patch.object(torch_learner, "get_device", return_value="cpu"),
        pytest.raises(TrialError, match="weights are on the CPU"),
    ):
        build(config_of("dense", "PPO", "torch"), gpus=1, in_rllib=True)


def test_the_target_lstm_has_its_weights_in_one_block_for_cudnn(build):
    import torch

    with mock.patch.object(torch.nn.LSTM, "flatten_parameters", autospec=True) as flatten:
        trainer = build(config_of("masked lstm", "APPO", "torch"))
    target = trainer.learners["shared"]._target.layers[0].towers["policy"].lstm
    assert any(call.args[0] is target for call in flatten.call_args_list)
