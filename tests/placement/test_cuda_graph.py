"""Gradient steps that are replayed as a CUDA graph, and what happens when that goes wrong."""

from unittest import mock

import numpy as np
import pytest

from harness.envs.vector.episode_stats import EpisodeStats
from harness.plan.trial import FastPaths
from harness.sampling.rollout import Rollout
from tests.backends.support import LSTM, gradient_steps, sample, settings
from tests.placement.models import BUILT_IN, ONLY_TORCH, config_of, with_algorithms
from tests.support import warned

pytestmark = ONLY_TORCH


def changing(model="dense", algorithm="PPO", **training):
    """Settings in which the coefficients differ in each iteration."""
    config = config_of(model, algorithm, "torch")
    schedules = {"lr": [[0, 0.01], [120, 0.001]], "entropy_coeff": [[0, 0.2], [120, 0]]}
    config["training"] |= {"num_epochs": 4, "minibatch_size": 80} | schedules | training
    return config


def trained(build, config, *, with_graphs=True):
    trainer = build(config, gpus=1, paths=FastPaths(compiles_on_gpu=with_graphs))
    return trainer, [trainer.step().row() for _ in range(3)]


def graphs_of(trainer):
    return len(trainer.learners["shared"].device.graphs)


def assert_learns_as_plain_steps_do(build, config, trainer, results):
    """Up to rounding, as a graph has room for more rows."""
    plain, expected = trained(build, config, with_graphs=False)
    for ours, theirs in zip(results, expected, strict=True):
        stats = theirs["policies"]["shared"]
        assert ours["policies"]["shared"] == pytest.approx(stats, rel=1e-2, abs=1e-4)
    found, weights = (each.policy_weights().weights["shared"] for each in (trainer, plain))
    for key, array in weights.items():
        np.testing.assert_allclose(found[key], array, atol=2e-3)


@with_algorithms(BUILT_IN)
def test_one_graph_serves_the_run_and_equals_plain_steps(build, gpu, model, algorithm):
    config = changing(model, algorithm)
    trainer, results = trained(build, config)
    assert not warned(results[-1], "fast path") and graphs_of(trainer) == 1
    if hasattr(gpu, "capturer"):  # One more replay was compared with a plain step.
        assert gpu.capturer.replays == gradient_steps(trainer) + 1
    assert_learns_as_plain_steps_do(build, config, trainer, results)


def test_agents_that_come_and_go_need_no_other_graph_until_there_are_many_more(build, gpu):
    config = settings("tasks.py:Recall", model=LSTM | {"max_seq_len": 4}, minibatch_size=None)
    config["env"] = {"source": "airnet", "args": {"aircraft": 6, "stations": 1}}
    trainer, results = trained(build, config)
    assert len({each["policies"]["shared"]["rows"] for each in results}) > 1 == graphs_of(trainer)
    rollouts = trainer.runners.local_worker.sample(240, trainer.policy_weights()).rollouts
    trainer._update(trainer.learners["shared"], rollouts, EpisodeStats())
    assert not warned(trainer.step().row(), "fast path") and graphs_of(trainer) == 2


@pytest.mark.parametrize("with_graphs", [False, True])
def test_sequences_that_grow_or_shrink_are_padded_little(build, gpu, monkeypatch, with_graphs):
    config = settings("tasks.py:Recall", model=LSTM | {"max_seq_len": 40}, minibatch_size=None)
    trainer = build(config, gpus=1, paths=FastPaths(compiles_on_gpu=with_graphs))
    learner, whole = trainer.learners["shared"], sample(trainer, 120)["shared"]
    ends = {"terminateds": np.ones(len(whole), bool), "truncateds": np.zeros(len(whole), bool)}
    monkeypatch.setattr(learner.device, "loop", loop := mock.Mock(wraps=learner.device.loop))
    for length in (2, 24, 30, 24, 20, 3, 2):
        count = len(whole) // length
        states = [np.zeros((count, 16), np.float32)] * 2
        rollout = Rollout(whole.columns | ends, {}, np.full(count, length), states)
        trainer._update(learner, {"shared": rollout}, EpisodeStats())
        rows = loop.call_args.args[3]["rows"].shape[-1]
        assert rows <= 1.5 * 1.5 * len(whole) if with_graphs else rows == len(whole)
    assert graphs_of(trainer) == (4 if with_graphs else 0)


def test_target_kl_ends_the_replays(build, gpu):
    config = changing(target_kl=1e-9, num_epochs=8, minibatch_size=20)
    trainer, results = trained(build, config)
    assert gradient_steps(trainer) == 3 * -(-results[0]["policies"]["shared"]["rows"] // 20)
    assert_learns_as_plain_steps_do(build, config, trainer, results)


def test_a_custom_module_and_a_large_update_take_plain_steps(build, gpu, monkeypatch):
    from harness.backends.torch import device

    assert not graphs_of(trained(build, changing("custom"))[0])
    monkeypatch.setattr(device, "MAX_BYTES", 100)
    trainer, results = trained(build, changing())
    assert not graphs_of(trainer) and not warned(results[-1], "fast path")


@pytest.mark.parametrize("factor", [0, 2, float("nan")])
def test_a_graph_with_a_wrong_result_is_reported_and_not_used(build, gpu, monkeypatch, factor):
    from harness.backends.torch import cuda_graph

    def capture(self, work):
        return lambda: {key: factor * each for key, each in work().items()}

    monkeypatch.setattr(type(cuda_graph.shared_capturer()), "capture", capture)
    trainer, results = trained(build, changing())
    assert warned(results[0], "CUDA graphs, as its result differs from a plain step's")
    assert_learns_as_plain_steps_do(build, changing(), trainer, results)


def test_a_capture_that_fails_is_reported(build, pretend_gpu, monkeypatch):
    import torch

    def capture(work):
        work()
        raise torch.OutOfMemoryError("CUDA out of memory.\nAdvice")

    monkeypatch.setattr(pretend_gpu.capturer, "capture", capture)
    trainer, results = trained(build, changing())
    assert warned(results[-1], "CUDA graphs, as it failed with: CUDA out of memory")
    assert_learns_as_plain_steps_do(build, changing(), trainer, results)


def test_training_goes_on_after_cuda_refuses_a_capture(build, real_gpu, monkeypatch):
    import torch

    from harness.backends.torch.ops import TorchOps

    with monkeypatch.context() as patch:
        patch.setattr(TorchOps, "sqrt", lambda _, x: x.sqrt() + 0 * x.sum().item())
        trainer, results = trained(build, changing())
    assert "captur" in warned(results[-1], "fast path")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_learns_as_plain_steps_do(build, changing(), trainer, results)
    assert graphs_of(trained(build, changing())[0])
