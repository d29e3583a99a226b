"""The size of an environment's numbers makes no difference to what is learned."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from harness import load_policy
from harness.envs.vector.normalizer import RunningMeanStd
from harness.probing.probe import probe_env
from harness.spaces.actions import ActionCodec, ActionEncoding
from harness.spaces.encoders import RepeatedSpan
from tests.backends.support import train_until
from tests.support import case, experiment

INF = float("inf")


def standard(name, **args):
    return {
        "env": {"source": case(f"misread.py:{name}"), "args": args},
        "model": {"fcnet_hiddens": [16]},
        "training": {"train_batch_size": 128, "lr": 0.01, "num_minibatches": 2},
    }


@pytest.mark.parametrize(
    "args",
    [
        {"gain": 1e-10, "pay": 1e12},
        {"gain": 1e-10, "high": 1, "pay": 1e-10},
        {"gain": 1e12},
        {"offset": 1.7e9},
        {"offset": 1.7e9, "in_list": True},
    ],
)
def test_readings_and_rewards_of_any_size_are_learned_from(build, args):
    trainer = build(standard("Stronger", **args), envs_per_runner=16)
    result = train_until(trainer, 0.9 * args.get("pay", 1), iterations=15)
    assert result["info"]["right"] > 0.85


def test_small_differences_between_large_rewards_are_learned_from(build):
    trainer = build(standard("Stronger", base_pay=1.7e9), envs_per_runner=16)
    assert train_until(trainer, 1.7e9 + 0.9, iterations=15)["info"]["right"] > 0.85


def test_a_loaded_policy_reads_small_differences_between_large_numbers(build, save, framework):
    trainer = build(standard("Stronger", offset=1.7e9), envs_per_runner=16)
    train_until(trainer, 0.9, iterations=15)
    policy = load_policy(save(trainer), explore=False)
    assert policy.act({"a": 1.7e9 + np.array([1, 9]), "b": 1.7e9 + np.array([9, 1])}) == {
        "a": 1,
        "b": 0,
    }


@pytest.mark.parametrize(
    ("low", "high", "best"),
    [
        (1e9, 3e9, 2.4e9),
        (10, INF, 25),
        (-INF, -1e12, -2.5e12),
        (0, 1e12, 7e11),
        (-1e12, 1e12, 7e11),
        (-1e10, 1e10, 2),
        (1, 2e10, 2.5),
        (1e-10, 3e-10, 2.4e-10),
    ],
)
def test_actions_of_any_size_are_learned(build, low, high, best):
    trainer = build(standard("Aim", low=low, high=high, best=best), envs_per_runner=16)
    assert train_until(trainer, 0.7, iterations=25)["return_mean"] >= 0.7


@pytest.mark.parametrize(
    ("args", "fix"),
    [
        ({"low": 0, "high": 1e12, "best": 7e11, "noise": 0.1}, "env.action_scale: bounds"),
        ({"low": 1, "high": INF, "best": 2e9}, "env.action_scale: 1e9"),
        ({"low": -INF, "high": INF, "best": 2e9}, "env.action_scale: 1e9"),
    ],
)
def test_a_size_of_action_that_play_cannot_show_must_be_written(args, fix):
    env = {"source": case("misread.py:Aim"), "args": args}
    (refusal,) = probe_env(experiment(env=env)).refusals
    assert fix in refusal
    layout = probe_env(experiment(env=env | {"action_scale": 1e9}))
    assert layout.refusals == []
    assert layout.policies["shared"].actions.decode(np.ones((1, 1), np.float32)) == [1e9]


def test_stored_weights_keep_their_scales():
    codec = ActionCodec(Box(10, INF, (1,)), encoding=ActionEncoding(scale=None))
    assert codec.decode(np.array([[0.5], [12]], np.float32)) == [10, 12]
    arrays = {"count": np.array(9), "mean": np.array([1.7e9, 0]), "squares": np.zeros(2)}
    rows = RunningMeanStd.from_arrays(arrays).standardise(np.array([[1.7e9 + 9, 1e-4]]))
    assert rows.tolist() == [[0, 1]]


def test_a_lists_statistics_are_those_of_its_items_however_they_were_gathered():
    rows = np.array([[7, 1, 2, 1, 4], [9, 1, 6, 0, 0], [8, 0, 0, 0, 0]], float)
    lists = [RepeatedSpan(1, 5, 2)]
    in_parts = RunningMeanStd.of(rows[2:], lists) + RunningMeanStd.of(rows[:2], lists)
    for stats in (in_parts, RunningMeanStd.of(rows).shared_across(lists)):
        assert stats.mean == pytest.approx([8, 0, 4, 0, 4])
        assert stats.variance == pytest.approx([2 / 3, 1, 8 / 3, 1, 8 / 3])


def test_a_previous_reward_reaches_the_network_at_about_1(build):
    config = standard("Stronger", pay=1e12)
    config["model"] |= {"rnn": "gru", "lstm_use_prev_reward": True}
    assert build(config).spec.layout.policies["shared"].reward_unit == 1e12
