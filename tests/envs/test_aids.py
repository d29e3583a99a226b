"""Masks, the critic's view, fixed policies and described spaces, with no network."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from harness import ConfigError
from harness.envs import Repeated
from harness.envs.serialization import space_from_json, space_to_json
from harness.envs.vector.env import MultiAgentVectorEnv, make_envs
from harness.envs.vector.global_state import MeanPooledState
from harness.envs.vector.timestep import FIRST, TERMINATED, TimeSteps
from harness.sampling.probe import probe_env
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, read_masks
from tests.support import case, experiment

ACTION = Dict(a=Tuple([Discrete(2, start=5), Box(10, 20, (2,))]), b=MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    "mask", [[1, 0, 0, 1, 1], ([1, 0], np.array([0, 1, 1])), {"y": [0, 1, 1], "x": [True, False]}]
)
def test_a_mask_may_be_flat_or_nested(mask):
    codec = ActionCodec(Dict(x=Discrete(2), y=Discrete(3), z=Box(0, 1, (1,))))
    allowed = read_masks([mask, None, [0] * 5], np.array([True, True, False]), codec, str)
    assert allowed.astype(int).tolist() == [[1, 0, 0, 1, 1, 1, 1], [1] * 7, [1] * 7]


def test_a_mask_that_allows_nothing_names_the_agent():
    with pytest.raises(ConfigError, match="Agent a_0, step 0: action_mask allows nothing for part"):
        probe_env(experiment(case("teamwork.py:Locked"), {"allow_nothing": True}))


MISFIT = """
from tests.cases.tasks import Steady
class Env(Steady):
    def step(self, actions):
        return *super().step(actions)[:4], {"a_0": {"action_mask": [1, 1, 1]}}
"""


def test_what_is_no_mask_is_a_warning_unless_masks_are_insisted_on(tmp_path):
    (tmp_path / "misfit.py").write_text(MISFIT)
    env = {"source": f"{tmp_path}/misfit.py:Env"}
    layout = probe_env(experiment(env=env))
    assert layout.policies["shared"].masked is False
    assert "needs 2 flags" in layout.notes[0]
    with pytest.raises(ConfigError, match=r"Agent a_0, step 1: action_mask is \[1, 1, 1\]"):
        probe_env(experiment(env=env | {"action_mask": True}))


@pytest.mark.parametrize("face", ["arrays", "dicts"])
def test_airnet_masks_its_empty_places_and_a_function_gets_raw_observations(face):
    policies = {
        "ac": {"agents": "ac_*"},
        "bs": {"agents": "bs_*", "fixed": case("teamwork.py:keep_quiet")},
    }
    settings = experiment(args={"face": face}, policies=policies)
    vector_env = MultiAgentVectorEnv(make_envs(settings, [0]), probe_env(settings), settings)
    vector_env.reset(0, 0)
    (timesteps,) = vector_env.poll().values()
    filled = timesteps.observations[:, : 31 * 11 : 11]
    assert 0 < filled.mean() < 0.5
    np.testing.assert_array_equal(timesteps.extras[MASK], np.tile(np.c_[np.ones(16), filled], 3))


def test_a_functions_stray_action_is_named():
    policies = {"a": {"agents": "a_*"}, "b": {"agents": "b_*", "fixed": case("teamwork.py:stray")}}
    with pytest.raises(ConfigError, match=r"policies.b.fixed gave 7 for agent b_0"):
        probe_env(experiment(case("teamwork.py:Duel"), policies=policies))


def test_encoding_an_action_undoes_decoding():
    codec = ActionCodec(ACTION)
    rows = codec.random(20, np.random.default_rng(0))
    np.testing.assert_allclose([codec.encode(a) for a in codec.decode(rows)], rows, atol=1e-6)


def test_the_pool_holds_the_agents_that_are_present_in_each_environment():
    pool = MeanPooledState(probe_env(experiment(case("tasks.py:Steady"))), 2)

    def arrive(slots, envs, step_types, values):
        columns = map(np.array, (slots, envs, step_types, [0.0] * len(slots)))
        return pool({"shared": TimeSteps(*columns, np.array(values, np.float32)[:, None])})

    first = arrive([0, 1, 2], [0, 0, 1], [FIRST] * 3, [1, 3, 10])
    np.testing.assert_allclose(first, [[2, np.log(3)], [10, np.log(2)]])
    np.testing.assert_allclose(arrive([0], [0], [TERMINATED], [5])[0], [4, np.log(3)])
    np.testing.assert_allclose(arrive([0], [1], [FIRST], [20]), [[3, np.log(2)], [15, np.log(3)]])


@pytest.mark.parametrize(
    "space",
    [
        ACTION,
        Box(np.array([-np.inf, 0]), np.array([3, np.inf]), dtype=np.float64),
        Box(0, 255, (8, 8, 3), np.uint8),
        Box(-1, 1, ()),
        Repeated(Dict({1: MultiBinary([2, 2]), 2: MultiBinary(3)}), 4),
        MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, -1]]),
    ],
    ids=str,
)
def test_a_space_survives_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False)
    assert space_from_json(json.loads(text), "x") == space


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"Box": {}}, "x must hold one of box, discrete"),
        ({"box": {"shape": [2], "lo": 1}}, "x.box: got an unexpected key 'lo'"),
        ({"box": {"low": 0}}, "it needs a shape"),
        ({"box": {"shape": [2], "low": 1, "high": 0}}, "x.box: "),
        ({"box": {"shape": [10**5, 10**5]}}, "over 10,000,000 numbers"),
        ({"discrete": 0}, "whole numbers from 1 up"),
        ({"dict": {"a": {"discrete": "two"}}}, "x.dict.a.discrete: "),
        ({"repeated": {"max_len": 2}}, "missing 1 required"),
    ],
)
def test_a_faulty_space_is_named(spec, expected):
    with pytest.raises(ConfigError, match=expected):
        space_from_json(spec, "x")
