"""The arithmetic of the speed benchmarks, and the arrays that they give to other trainers."""

from importlib import import_module

import numpy as np
import pytest

from tests.support import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    return import_module


def test_a_rate_leaves_out_the_start_and_the_warm_up(script):
    counts = {10: 100, 11: 900, 12: 1000, 13: 1100, 16: 1200}
    lines = [{"time": time, "trained": count} for time, count in counts.items()]
    timing = script("timing")
    assert timing.Measured(lines, 0).rate() == 50
    assert timing.is_timed(4)(lines) and not timing.is_timed(4)(lines[:-1])


def test_a_peers_workers_share_the_batch_and_the_minibatches_that_harness_has(script):
    workload = {
        "env": {"source": "slow_sim.py:SlowSim", "args": {"agents": 3}},
        "training": {"train_batch_size": 512, "num_minibatches": 4},
        "resources": {},
        "workers": 2,
    }
    spread = script("compare").spread_over(workload)
    assert spread["training"]["train_batch_size"] == 512
    assert spread["training"]["minibatch_size"] == 384
    assert 512 % (2 * spread["resources"]["envs_per_runner"]) == 0


def test_a_seat_is_paid_for_its_own_action(script):
    env = {"source": "slow_sim.py:SlowSim", "args": {"agents": 3, "ms": 0}}
    copies = script("seats").Copies(env, 2)
    actions = copies.reset()[0][:, :5].argmax(axis=1)
    actions[4] = (actions[4] + 1) % 5
    assert copies.step(actions)[1].tolist() == [1, 1, 1, 1, 0, 1]


def test_a_new_aircraft_takes_the_seat_of_one_that_leaves(script):
    copies = script("seats").Copies({"source": "relay.py:Relay"}, 1)
    copies.reset()
    relay, ends = copies._envs[0], 0
    for _ in range(60):
        rows, _, ended, *_ = copies.step(np.zeros((14, 2), int))
        ends += ended.sum()
    assert ends == relay.flown - 12 > 0
    assert rows.shape == (14, 6 + 8 * 8)
