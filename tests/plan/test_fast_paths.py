"""What the plan chooses for each policy, and the reasons that it gives."""

from dataclasses import replace
from functools import cache

import pytest

from harness import HardwareError
from harness.envs.layout import WorldsLayout
from harness.plan.fast_paths import Chooser
from harness.plan.resources import TrialPlan
from harness.plan.trial import FastPaths, TrialSpec
from harness.probing.probe import probe_env
from tests.support import WORKSTATION, case, experiment

DENSE, PICTURES = case("tasks.py:Recall"), case("teamwork.py:Pictures")
MANY = {"envs_per_runner": 8}


@cache
def pictures():
    return probe_env(experiment(PICTURES))


def choose(source, plan=None, worlds=None, inventory=WORKSTATION, **settings):
    chosen = experiment(source, **{"framework": "torch"} | settings)
    layout, plan = (
        replace(
            pictures() if source == PICTURES and "policies" not in settings else probe_env(chosen),
            worlds=worlds,
        ),
        TrialPlan(**{"gpus": 1} | (plan or {})),
    )
    paths, choices = Chooser(TrialSpec(chosen, layout, plan, 0), inventory, False).choose()
    return paths, "\n".join(f"{each.what}: {each.value}: {each.reason}" for each in choices)


@pytest.mark.parametrize(
    ("source", "plan", "settings", "expected"),
    [
        (DENSE, {}, {}, "CPU: a dense network on 4 rows a step: too little"),
        (DENSE, {"envs_per_runner": 512}, {}, "GPU: a dense network on 2,048 rows a step"),
        (PICTURES, {}, {}, "CPU: convolutions on 4 rows a step: too little"),
        (PICTURES, MANY, {}, "GPU: convolutions on 32 rows a step"),
        (PICTURES, MANY | {"env_runners": 7}, {}, "GPU: convolutions"),
        ("airnet", MANY, {"model": {"encoder": "attention"}}, "CPU: attention"),
        ("airnet", {"envs_per_runner": 32}, {"model": {"encoder": "attention"}}, "GPU: attention"),
        (PICTURES, MANY | {"env_runners": 16}, {}, "memory has room for 13 runners there, not 16"),
        (PICTURES, MANY | {"env_runners": 1, "gpus": 0.5}, {}, "but runners cannot share a GPU"),
        (PICTURES, MANY | {"sampler": "rllib"}, {}, "but RLlib's sampler acts by itself"),
        (PICTURES, {"gpus": 0}, {}, "CPU: so is the learner"),
        (PICTURES, {}, {"resources": {"act_on": "cpu"}}, "CPU: as set"),
        (DENSE, {}, {"resources": {"act_on": "gpu"}}, "GPU: as set"),
    ],
)
def test_where_to_act(source, plan, settings, expected):
    paths, text = choose(source, plan, **settings)
    assert expected in text and bool(paths.acting_on_gpu) == expected.startswith("GPU")


def test_acting_on_a_gpu_that_has_no_room_is_refused():
    with pytest.raises(HardwareError, match=r"act_on is gpu, but memory has room(.|\n)*=auto"):
        choose(DENSE, {"env_runners": 16}, resources={"act_on": "gpu"})


def test_only_policies_with_the_same_settings_and_like_rows_are_stacked():
    blocks = {name: {"agents": name} for name in ("a_0", "a_1", "b_0", "b_1")}
    blocks["b_1"]["training"] = {"lr": 0.1}
    paths, text = choose(DENSE, {"gpus": 0}, policies=blocks)
    assert paths.stacks == paths.acting_together == (("a_0", "a_1", "b_0"),)
    assert "ONNX Runtime, for a_0, a_1, b_0: 3 like policies learn as one" in text
    assert not (paths.needs_rllib or paths.needs_framework)
    assert choose(DENSE, policies=blocks)[0].stacks == paths.stacks
    uneven = {"one": {"agents": "a_0"}, "three": {"agents": ["a_1", "b_*"]}}
    assert choose(DENSE, {"gpus": 0}, policies=uneven)[0].stacks == ()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": {"fcnet_hiddens": [1024, 1024]}}, "it has over"),
        ({"model": {"rnn": "gru", "max_seq_len": 100}}, "max_seq_len is over"),
        ({"training": {"precision": "bfloat16"}}, "bfloat16, which most CPUs are slower in"),
        ({"rllib": {"callbacks": {"callbacks_class": "a.py:B"}}}, "callbacks and connectors"),
    ],
)
def test_why_a_policy_learns_in_its_framework(settings, reason):
    paths, text = choose(DENSE, {"gpus": 0}, **settings)
    assert reason in text and not paths.learning_in_onnx and paths.needs_framework


def test_fast_paths_can_be_turned_off():
    paths, _ = choose(PICTURES, policies="per_agent", resources={"fast_paths": False})
    assert paths == FastPaths(runners_need_framework=False)


def test_attention_learns_and_acts_on_a_cpu_with_no_framework():
    paths, text = choose(
        "airnet", {"gpus": 0}, model={"encoder": "attention", "fcnet_hiddens": [64]}
    )
    assert "update: ONNX Runtime" in text and not paths.needs_framework


@pytest.mark.parametrize(
    ("framework", "rnn", "way"),
    [
        ("torch", "lstm", "as a CUDA graph"),
        ("tensorflow", None, "XLA"),
        ("tensorflow", "gru", "cuDNN"),
    ],
)
def test_a_gpu_compiles_attention_and_its_runners_need_no_framework(framework, rnn, way):
    settings = {"model": {"encoder": "attention", "rnn": rnn}, "resources": {"act_on": "cpu"}}
    paths, text = choose("airnet", {"env_runners": 3}, framework=framework, **settings)
    assert way in text and paths.needs_framework and not paths.runners_need_framework


def test_an_environment_on_the_gpu_is_sampled_there_or_the_plan_says_why_not():
    worlds = WorldsLayout(64, is_on_gpu=True)
    paths, text = choose(DENSE, worlds=worlds, policies="per_agent")
    assert paths.samples_on_gpu and len(paths.acting_on_gpu) == 4 and "stay on the GPU" in text
    paths, text = choose(DENSE, worlds=worlds, model={"rnn": "gru", "critic": "central"})
    assert paths.samples_on_gpu
    paths, text = choose(DENSE, worlds=worlds, resources={"act_on": "cpu"})
    assert not paths.samples_on_gpu and "copied to the host: resources.act_on is cpu" in text


@pytest.mark.parametrize(("envs", "groups"), [(1, (("one", "three"),)), (64, ())])
def test_policies_with_unlike_rows_act_as_one_while_the_padding_is_small(envs, groups):
    uneven = {"one": {"agents": "a_0"}, "three": {"agents": ["a_1", "b_*"]}}
    paths, _ = choose(DENSE, {"gpus": 0, "envs_per_runner": envs}, policies=uneven)
    assert paths.acting_together == groups
