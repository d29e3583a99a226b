"""Gradient steps that are replayed as a CUDA graph, and what happens when that goes wrong."""

import numpy as np
import pytest

from harness.plan.trial import FastPaths
from tests.placement.models import BUILT_IN, ONLY_TORCH, config_of, with_algorithms
from tests.support import warned

pytestmark = ONLY_TORCH


def changing(model="dense", algorithm="PPO", **training):
    """Settings in which the constants that a graph holds differ in each iteration."""
    config = config_of(model, algorithm, "torch")
    schedules = {"lr": [[0, 0.01], [120, 0.001]], "entropy_coeff": [[0, 0.2], [120, 0]]}
    config["training"] |= {"num_epochs": 4, "minibatch_size": 80} | schedules | training
    return config


def trained(build, config, *, with_graphs=True):
    trainer = build(config, gpus=1, paths=FastPaths(compiles_on_gpu=with_graphs))
    return trainer.learners["shared"], [trainer.step().row() for _ in range(3)]


def assert_learns_as_plain_steps_do(build, config, learner, results):
    plain, expected = trained(build, config, with_graphs=False)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours["policies"] == theirs["policies"]
    np.testing.assert_equal(learner.get_state(), plain.get_state())


@with_algorithms(BUILT_IN)
def test_replayed_steps_equal_plain_ones(build, gpu, model, algorithm):
    config = changing(model, algorithm)
    learner, results = trained(build, config)
    assert not warned(results[-1], "fast path")
    assert learner.graphs.replays == learner.gradient_steps()
    assert_learns_as_plain_steps_do(build, config, learner, results)


def test_target_kl_ends_the_replays(build, gpu):
    config = changing(target_kl=1e-9, num_epochs=8, minibatch_size=20)
    learner, results = trained(build, config)
    assert learner.gradient_steps() == 3 * -(-results[0]["policies"]["shared"]["rows"] // 20)
    assert_learns_as_plain_steps_do(build, config, learner, results)


def test_a_custom_module_and_a_large_or_short_update_take_plain_steps(build, gpu, monkeypatch):
    from harness.backends.torch import cuda_graph

    assert trained(build, changing("custom"))[0].graphs is None
    assert trained(build, changing(num_epochs=3, minibatch_size=None))[0].graphs.replays == 0
    monkeypatch.setattr(cuda_graph, "MAX_BYTES", 100)
    learner, results = trained(build, changing())
    assert learner.graphs.replays == 0 and not warned(results[-1], "fast path")


@pytest.mark.parametrize("repeats", [0, 2, float("nan")])
def test_a_graph_with_a_wrong_result_is_reported_and_not_used(build, gpu, monkeypatch, repeats):
    import torch

    from harness.backends.torch import cuda_graph

    def capture(self, work, size):
        if np.isnan(repeats):
            return lambda: work() * repeats
        return lambda: [work(), work()][0] if repeats else torch.zeros(8, device="cuda:0")

    monkeypatch.setattr(type(cuda_graph.shared_capturer()), "capture", capture)
    learner, results = trained(build, changing())
    assert warned(results[0], "CUDA graphs, as its result differs from a plain step's")
    assert_learns_as_plain_steps_do(build, changing(), learner, results)


def test_a_later_graph_that_goes_wrong_is_caught_too(build, pretend_gpu, monkeypatch):
    from tests.placement.pretend_gpu import PretendCapturer

    faults = iter([False, True])
    wrong = lambda _, work, size: (lambda: [work(), work()][0]) if next(faults) else work  # noqa: E731
    monkeypatch.setattr(PretendCapturer, "capture", wrong)
    learner, results = trained(build, changing())
    assert [bool(warned(each, "fast path")) for each in results] == [False, True, True]
    assert_learns_as_plain_steps_do(build, changing(), learner, results)


def test_a_capture_that_fails_halfway_is_reported_and_leaves_no_gradient(
    build, pretend_gpu, monkeypatch
):
    import torch

    from tests.placement.pretend_gpu import PretendCapturer

    trainer = build(changing(), gpus=1, paths=FastPaths(compiles_on_gpu=True))
    learner = trainer.learners["shared"]

    def capture(self, work, size):
        for parameter in learner.module.parameters():
            parameter.grad = torch.ones_like(parameter)
        raise torch.OutOfMemoryError("CUDA out of memory.\nAdvice")

    monkeypatch.setattr(PretendCapturer, "capture", capture)
    results = [trainer.step().row() for _ in range(3)]
    assert warned(results[-1], "CUDA graphs, as it failed with: CUDA out of memory")
    assert_learns_as_plain_steps_do(build, changing(), learner, results)


def test_training_goes_on_after_cuda_refuses_a_capture(build, real_gpu):
    trainer = build(changing(), gpus=1, paths=FastPaths(compiles_on_gpu=True))
    learner = trainer.learners["shared"]
    learner.module.value_head.register_forward_hook(lambda *call: call[2].sum().item() and None)
    results = [trainer.step().row() for _ in range(3)]
    assert "captur" in warned(results[-1], "fast path")
    assert_learns_as_plain_steps_do(build, changing(), learner, results)
    assert trained(build, changing())[0].graphs.replays


def test_graphs_of_changing_sizes_take_no_more_memory_as_they_go(real_gpu):
    import torch

    from harness.backends.torch.cuda_graph import Capturer

    capturer, one, reserved = Capturer(), torch.ones(1, device="cuda:0"), []
    for mib in [*range(20, 60, 2), *range(58, 20, -2)]:
        total = capturer.capture(lambda mib=mib: one.repeat(mib << 18).max(), mib)()
        reserved.append(torch.cuda.memory_reserved() >> 20)
    assert total == 1 and max(reserved) - reserved[0] <= 2 * 58
