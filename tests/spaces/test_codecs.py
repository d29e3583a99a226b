import gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

from harness.envs import Repeated
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.observations import ObservationCodec

SPACE = Dict(
    own=Tuple([Discrete(3, start=1), MultiDiscrete([2, 2]), MultiBinary(2)]),
    peers=Repeated(Dict(range=Box(0, 400, (1,)), speed=Box(-np.inf, np.inf, (2,))), 2),
)


def observation(**peer):
    return {"own": (3, [1, 0], [0, 1]), "peers": [{"range": [100], "speed": [7, -9]} | peer]}


def encode(space, *values):
    return ObservationCodec(space).encode(values, "row {}".format)


def test_a_nested_observation_by_hand():
    own, peers = [0, 0, 1, 0, 1, 1, 0, 0, 1], [1, -0.5, 7, -9, 0, 0, 0, 0]
    assert encode(SPACE, observation()).tolist() == [own + peers]


def test_bounds_that_stand_for_no_limit_do_not_scale():
    space = Box(np.array([0, -1e10, 0, 5]), np.array([10, 1e10, np.inf, 5]), dtype=np.float64)
    assert encode(space, [15, 3, 4, 5]).tolist() == [[2, 3, 4, 5]]


def test_a_scalar_is_accepted_for_a_box_of_one_number():
    assert encode(Box(-1, 1, (1,)), 0.5, [0.25]).tolist() == [[0.5], [0.25]]


@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        (observation(range=[np.nan]), "observation.peers[0].range holds NaN"),
        (observation(speed=[1e60, 0]), "observation.peers[0].speed holds infinity"),
        (observation(speed=[1, 2, 3]), "peers[0].speed has shape (3,), but its space has (2,)"),
        (observation(speed=[[1], [2]]), "peers[0].speed has shape (2, 1)"),
        (observation(speed=None), "peers[0].speed is None, not numbers"),
        (observation(range="7"), "peers[0].range is '7', not numbers"),
        (observation(colour=1), "observation.peers[0].colour is not in the space"),
        ({"own": (1, [0, 0], [0, 0])}, "observation.peers is missing"),
        (observation() | {"peers": observation()["peers"] * 3}, "peers has 3 items, but its"),
        (observation() | {"own": (0, [0, 0], [0, 0])}, "own[0] is 0, which is not in Discrete"),
        (observation() | {"own": (1.5, [0, 0], [0, 0])}, "own[0] is 1.5, which is not in"),
        (observation() | {"own": (1, [0, 2], [0, 0])}, "own[1] is [0, 2], which is not in"),
        (None, "observation is None, not a dict"),
    ],
)
def test_a_bad_observation_is_named_by_row_and_field(bad, expected):
    with pytest.raises(EnvError, match=r"^row 1: ") as caught:
        encode(SPACE, observation(), bad, observation())
    assert expected in str(caught.value)


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
leaves = st.one_of(
    st.builds(Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(MultiDiscrete),
    st.integers(1, 3).map(MultiBinary),
    st.builds(Box, st.sampled_from([-3, 0]), st.sampled_from([1, 9]), shapes),
    st.builds(Box, st.just(2), st.just(5), shapes, st.just(np.int32)),
)


def composites(children):
    return st.lists(children, min_size=1, max_size=3).map(Tuple) | st.dictionaries(
        st.sampled_from("abc"), children, min_size=1
    ).map(Dict)


def nested(children):
    return composites(children) | st.builds(Repeated, children, st.integers(1, 3))


def sampled(space, rng):
    if isinstance(space, Repeated):
        return [sampled(space.child_space, rng) for _ in range(rng.integers(space.max_len + 1))]
    if isinstance(space, Dict):
        return {key: sampled(child, rng) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(sampled(child, rng) for child in space)
    space.seed(int(rng.integers(1000)))
    return space.sample()


def reference_encoding(space, value):
    """One value's encoding, written without batches."""
    if isinstance(space, Repeated):
        width = len(
            reference_encoding(
                space.child_space, sampled(space.child_space, np.random.default_rng(0))
            )
        )
        filled = [x for item in value for x in [1, *reference_encoding(space.child_space, item)]]
        return filled + [0] * (1 + width) * (space.max_len - len(value))
    if isinstance(space, Dict | Tuple):
        keys = sorted(space.spaces) if isinstance(space, Dict) else range(len(space))
        return [x for key in keys for x in reference_encoding(space[key], value[key])]
    if isinstance(space, Discrete):
        return [value - space.start == option for option in range(space.n)]
    if isinstance(space, MultiDiscrete):
        return [v == option for v, n in zip(value, space.nvec, strict=True) for option in range(n)]
    if isinstance(space, Box):
        value = 2 * (value - space.low) / (space.high - space.low) - 1
    return np.ravel(value).tolist()


def stacked(space, values, rng):
    if isinstance(space, Repeated):
        child, most = space.child_space, space.max_len
        padded = [value + [sampled(child, rng)] * (most - len(value)) for value in values]
        items = stacked(child, [item for value in padded for item in value], rng)
        return regrouped(items, most), np.array([len(value) for value in values])
    if isinstance(space, Dict):
        return {key: stacked(child, [v[key] for v in values], rng) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(stacked(child, [v[i] for v in values], rng) for i, child in enumerate(space))
    return np.array(values)


def regrouped(tree, size):
    if isinstance(tree, dict):
        return {key: regrouped(value, size) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(regrouped(value, size) for value in tree)
    return tree.reshape(-1, size, *tree.shape[1:])


@given(st.recursive(leaves, nested, max_leaves=6), st.integers(0, 99))
def test_batches_and_stacks_encode_as_a_plain_loop_does(space, seed):
    rng, space = np.random.default_rng(seed), canonical(space, "observation")
    values = [sampled(space, rng) for _ in range(4)]
    expected = np.array([reference_encoding(space, value) for value in values], float)
    np.testing.assert_allclose(encode(space, *values), expected, atol=1e-6)
    codec, rows = ObservationCodec(space), np.array([0, 3])
    joined = codec.join([stacked(space, values[:2], rng), stacked(space, values[2:], rng)], 2)
    np.testing.assert_allclose(codec.encode(joined, str, rows), expected[rows], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*Casting input")
@given(st.recursive(leaves, composites, max_leaves=5), st.integers(0, 99))
def test_any_flat_action_decodes_into_the_space(space, seed):
    codec = ActionCodec(space)
    rows = codec.random(5, np.random.default_rng(seed))
    rows[:, len(codec.discrete_sizes) :] *= 3
    assert all(action in space for action in codec.decode(rows))


def test_an_action_by_hand():
    codec = ActionCodec(Dict(a=Box(10, 20, (2,)), b=Discrete(3, start=5), c=Box(0, np.inf, (1,))))
    row = np.array([[2, -0.5, 4, 7]], np.float32)
    np.testing.assert_equal(codec.decode(row), [{"a": [12.5, 20], "b": 7, "c": [7]}])
    assert codec.as_features(row).tolist() == [[0, 0, 1, -0.5, 1, 1]]


def test_encoding_an_action_undoes_decoding():
    space = Dict(a=Tuple([Discrete(2, start=5), Box(10, 20, (2,))]), b=MultiDiscrete([2, 3]))
    codec = ActionCodec(space)
    rows = codec.random(20, np.random.default_rng(0))
    np.testing.assert_allclose([codec.encode(a) for a in codec.decode(rows)], rows, atol=1e-6)


def test_images_are_found_inside_other_spaces():
    space = Dict(
        a=Box(0, 1, (5,)),
        b=Box(0, 255, (3, 9, 8), np.uint8),
        c=Box(0, 255, (8, 8), np.uint8),
        d=Box(0, 1, (3, 3, 2)),
    )
    images = ObservationCodec(space).images
    assert [(i.start, i.shape, i.channels_first) for i in images] == [
        (5, (3, 9, 8), True),
        (221, (8, 8, 1), False),
    ]


def test_old_gym_spaces_become_gymnasiums():
    old = gym.spaces
    space = old.Dict(b=old.Tuple([old.Discrete(2), old.MultiBinary(3)]), a=old.Box(0, 1, (2,)))
    assert canonical(space, "x") == Dict(a=Box(0, 1, (2,)), b=Tuple([Discrete(2), MultiBinary(3)]))
    assert canonical(old.MultiDiscrete([2, 3]), "x") == MultiDiscrete([2, 3])


def test_an_unsupported_space_names_its_field():
    with pytest.raises(EnvError, match=r"observation\.name has the space Text"):
        canonical(Dict(name=Text(4)), "observation")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0, 10), (-10, 1e6), (-0.3, 77.7), (-np.inf, np.inf)])
def test_a_scripts_whole_numbers_reach_the_environment_whole(dtype, low, high):
    codec = ActionCodec(Box(low, high, (11,), dtype))
    (action,) = codec.decode(codec.encode(given := np.arange(11))[None])
    assert action.tolist() == given.tolist()
