"""Stacked policies against the same policies in their framework, one at a time."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from harness import ConfigError, backends, load_policy
from harness.envs.vector.episode_stats import EpisodeStats
from harness.learning import onnx_learner
from harness.plan.trial import FastPaths
from tests.backends.support import (
    LSTM,
    assert_learn_alike,
    gradient_steps,
    sample,
    settings,
    train_until,
)

GRU = {"rnn": "gru", "lstm_cell_size": 8, "layer_norm": True, "max_seq_len": 2}
ATTENTION = {"encoder": "attention", "attention_size": 4}
CASES = {
    "discrete": ("PPO", {}, {}, {"minibatch_size": 50}),
    "masked, clipped": (
        "PPO",
        {"actions": "multi_discrete", "masked": True},
        {"fcnet_activation": "relu", "vf_share_layers": True},
        {"grad_clip": 0.05, "clip_param": 0.01, "vf_clip_param": 0.5, "entropy_coeff": 0.1},
    ),
    "continuous": (
        "PPO",
        {"actions": "box"},
        {"free_log_std": True, "fcnet_activation": "swish", "fcnet_hiddens": [8, 1]},
        {"entropy_coeff": 0.05, "normalize_values": True},
    ),
    "no hidden layer": ("PPO", {"actions": "box"}, {"fcnet_hiddens": []}, {"use_kl_loss": False}),
    "lstm": ("PPO", {"masked": True}, LSTM, {"minibatch_size": 50}),
    "gru, central critic": ("PPO", {}, GRU | {"critic": "central", "fcnet_activation": "elu"}, {}),
    "attention": ("PPO", None, ATTENTION, {"minibatch_size": 50}),
    "attention, gru": ("APPO", None, ATTENTION | GRU | {"critic": "central"}, {}),
    "appo": ("APPO", {"masked": True}, {}, {"use_kl_loss": True, "tau": 0.5}),
    "appo, two lstms": ("APPO", {"actions": "box"}, LSTM | {"vf_share_layers": False}, {}),
}
TWO = {"policies": {"a": {"agents": "a_*"}, "b": {"agents": "b_*"}}}


def config_of(name, **env):
    algorithm, args, model, training = CASES[name]
    source = "teamwork.py:Tallest" if "attention" in name else "tasks.py:Varied"
    config = settings(source, algorithm, args, model, **training)
    config["env"] |= env
    return config | TWO


def in_onnx(*names, acting_together=False):
    together = (names,) if acting_together else ()
    return FastPaths((names,), frozenset(names), together)


def plain(config):
    return config | {"resources": {"fast_paths": False}}


@pytest.mark.parametrize("name", CASES)
def test_stacked_policies_act_and_learn_as_separate_ones(build, name):
    stacked = build(config_of(name), paths="planned", envs_per_runner=3)
    assert stacked.spec.paths.stacks == stacked.spec.paths.acting_together == (("a", "b"),)
    assert_learn_alike(stacked, build(plain(config_of(name)), envs_per_runner=3))


@pytest.mark.parametrize("name", ["continuous", "lstm", "attention, gru"])
def test_a_lone_policy_with_wide_and_narrow_layers_learns_as_in_the_framework(build, name):
    config = config_of(name) | {"policies": "shared"}
    config["model"] |= {"fcnet_hiddens": [40, 5, 20]}
    alone = build(config, paths="planned", envs_per_runner=3)
    assert alone.spec.paths.learning_in_onnx == {"shared"}
    assert_learn_alike(alone, build(plain(config), envs_per_runner=3), iterations=1)


def test_the_environments_settings_apply_to_each_policy_of_a_stack(build):
    config = config_of("lstm", normalize=True, agent_id=True, frame_stack=2, team_reward="mean")
    config["model"] |= {"critic": "central", "vf_share_layers": False}
    stacked = build(config, paths="planned", envs_per_runner=6)
    assert_learn_alike(stacked, build(plain(config), envs_per_runner=6))


def test_an_array_environment_whose_policies_have_unequal_rows(build):
    config = settings("tasks.py:Varied", minibatch_size=40) | {"policies": "per_agent"}
    config["env"] = {"source": "airnet", "args": {"aircraft": 3, "stations": 1}, "normalize": True}
    stacked = build(
        config, paths=in_onnx("ac_0", "ac_1", "ac_2", acting_together=True), envs_per_runner=2
    )
    assert_learn_alike(stacked, build(plain(config), envs_per_runner=2), iterations=2)


def test_policies_that_only_act_as_one_learn_as_separate_ones(build):
    config = settings("tasks.py:Varied", minibatch_size=40)
    config["env"] = {"source": "airnet", "args": {"aircraft": 5, "stations": 1}, "normalize": True}
    config["policies"] = {name: {"agents": f"{name}_*"} for name in ("ac", "bs")}
    config["model"] = {"fcnet_hiddens": [8]}
    joined = build(config, paths="planned", envs_per_runner=2)
    assert (joined.spec.paths.stacks, joined.spec.paths.acting_together) == ((), (("ac", "bs"),))
    assert_learn_alike(joined, build(plain(config), envs_per_runner=2), iterations=2)


def test_each_policy_takes_its_own_number_of_steps_and_stops_at_its_own_kl(build):
    config = settings("tasks.py:Varied", args={"actions": "mixed"}, minibatch_size=50)
    config["training"] |= {"target_kl": 0.004, "num_epochs": 6, "lr": 0.003}
    config["policies"] = {"one": {"agents": "a_0"}, "three": {"agents": ["a_1", "b_*"]}}
    stacked = build(config, paths=in_onnx("one", "three"))
    assert_learn_alike(stacked, build(plain(config)), iterations=2)
    one, three = (gradient_steps(stacked, name) for name in stacked.learners)
    epochs = one / 3, three / 8
    assert epochs[0] != epochs[1] and max(epochs) < 2 * 6


@pytest.mark.parametrize("name", ["discrete", "lstm", "attention"])
@pytest.mark.parametrize("threads", [2, 3])
def test_blocks_and_threads_change_nothing_and_repeat_exactly(build, monkeypatch, name, threads):
    whole = build(config_of(name), paths="planned")
    parts = [build(config_of(name), paths="planned", learner_threads=threads) for _ in range(2)]
    whole.step()
    for setting, value in {"BLOCK_ROWS": 7, "BLOCK_SEQUENCES": 3, "_WORTH_A_THREAD": 1}.items():
        monkeypatch.setattr(onnx_learner, setting, value)
    for trainer in parts:
        trainer.step()
    np.testing.assert_equal(*(trainer.snapshot().policies for trainer in parts))
    for key, array in whole.learners["b"].get_weights("b").items():
        np.testing.assert_allclose(parts[0].learners["b"].get_weights("b")[key], array, atol=2e-4)


def test_an_error_in_another_thread_ends_the_update(build, monkeypatch):
    trainer = build(config_of("discrete"), paths="planned", learner_threads=2)
    device, has_failed = trainer.learners["b"].device, threading.Event()
    run = device.run

    def fail_in_another_thread(*arguments):
        if threading.current_thread() is threading.main_thread():
            assert has_failed.wait(30)
            return run(*arguments)
        has_failed.set()
        raise MemoryError("no room for the block")

    monkeypatch.setattr(onnx_learner, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(device, "run", fail_in_another_thread)
    with pytest.raises(MemoryError, match="no room for the block"):
        trainer.step()


def test_wide_policies_learn_one_at_a_time_with_the_same_result(build, monkeypatch):
    together, apart = (build(config_of("discrete"), paths="planned") for _ in range(2))
    together.step()
    learner = apart.learners["b"]
    monkeypatch.setattr(onnx_learner, "BLOCK_WEIGHTS", learner.network.spec.weight_count)
    apart.step()
    assert {key[2] for key in learner.device._sessions} == {1} and len(learner.names) > 1
    for key, array in together.learners["b"].get_weights("b").items():
        np.testing.assert_allclose(apart.learners["b"].get_weights("b")[key], array, atol=2e-4)


@pytest.mark.parametrize("name", ["continuous", "gru, central critic", "appo, two lstms"])
def test_a_checkpoint_moves_between_a_stack_and_the_framework(build, framework, save, name):
    stacked = build(config_of(name), paths="planned")
    stacked.step()
    separate, again = (
        build(plain(config_of(name)), seed=1, eager=True, envs_per_runner=6),
        build(config_of(name), 1, paths="planned", envs_per_runner=6),
    )
    separate.load_snapshot(stacked.snapshot())
    again.load_snapshot(separate.snapshot())
    np.testing.assert_equal(again.snapshot().policies, stacked.snapshot().policies)
    assert_learn_alike(again, separate, iterations=1)
    assert load_policy(save(stacked)).act({"b_1": np.zeros(3)}).keys() == {"b_1"}


def test_another_networks_weights_are_refused(build, framework):
    other = config_of("discrete") | {"model": {"fcnet_hiddens": [5]}}
    with pytest.raises(ConfigError, match=r"policy a do not fit.*has shape"):
        build(config_of("discrete"), paths="planned").load_snapshot(build(other).snapshot())


def test_a_stack_learns_from_memory_with_no_framework(build):
    config = settings("tasks.py:Recall", model=LSTM, num_epochs=4) | {"policies": "per_agent"}
    spec = build(config, paths="planned", envs_per_runner=4).spec
    trainer = backends.build_trainer(
        replace(spec, paths=replace(spec.paths, needs_framework=False))
    )
    train_until(trainer, 3.6, 100)


@pytest.mark.ray
def test_remote_runners_act_with_a_stack_beside_a_policy_that_is_not_in_one(build):
    config = config_of("discrete", normalize=True) | {"evaluation": {"every": 1, "episodes": 2}}
    config["policies"] = {
        **{name: {"agents": name} for name in ("a_0", "a_1", "b_0")},
        "frozen": {"agents": "b_1", "trainable": False},
    }
    trainer = build(config, paths="planned", env_runners=2)
    result = [trainer.step().row() for _ in range(2)][-1]
    assert trainer.spec.stacks[1:] == [("frozen",)] and result["evaluation"]["episodes"] == 2
    assert [each["rows"] for each in result["policies"].values()] == [120] * 4
    assert abs(result["policies"]["b_0"]["approx_kl"]) < 0.1


def test_a_policy_without_rows_leaves_the_rest_of_its_stack_as_they_would_be(build):
    config = config_of("appo")
    stacked, separate = build(config, paths="planned"), build(plain(config))
    before = stacked.learners["a"].get_state("a")
    for trainer in (stacked, separate):
        trainer._update(trainer.learners["b"], {"b": sample(trainer)["b"]}, EpisodeStats())
    np.testing.assert_equal(stacked.learners["a"].get_state("a"), before)
    for key, array in separate.learners["b"].get_weights("b").items():
        np.testing.assert_allclose(stacked.learners["b"].get_weights("b")[key], array, atol=1e-3)


def test_policies_that_take_turns_learn_as_one_but_act_alone(build):
    config = settings("tasks.py:Varied") | {"policies": "per_agent"}
    config["env"] = {"source": "pettingzoo.classic.tictactoe_v3"}
    stacked = build(config, paths=in_onnx("player_1", "player_2"))
    assert_learn_alike(stacked, build(plain(config)), iterations=2)
