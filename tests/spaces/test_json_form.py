"""Spaces as JSON, as YAML declares them and checkpoints store them."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from harness import ConfigError
from harness.envs import Repeated
from harness.spaces.json_form import space_from_json, space_to_json


@pytest.mark.parametrize(
    "space",
    [
        Dict(a=Tuple([Discrete(2, start=5), Box(10, 20, (2,))]), b=MultiDiscrete([2, 3])),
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
