import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.envs.airnet import greedy, make
from harness.envs.airnet.network import RANGE, connect, hops_from
from harness.spaces.canonical import canonical
from harness.spaces.observations import ObservationCodec

ALONG_A_LINE = np.abs(np.arange(6.0) - np.arange(6.0)[:, None])


def pairs(aims):
    targets = np.full((6, 3), -1)
    for node, others in aims.items():
        targets[node, : len(others)] = others
    return {(int(a), int(b)) for a, b in np.argwhere(np.triu(connect(targets, ALONG_A_LINE)))}


def test_free_terminals_accept_the_nearest_nodes_that_aim_at_them():
    assert pairs({node: [0] for node in range(1, 6)}) == {(0, 1), (0, 2), (0, 3)}


def test_a_busy_node_links_only_with_those_that_it_aims_at():
    assert pairs({0: [3, 4, 5], 1: [0], 5: [0], 4: [1, 2, 3]}) == {
        (0, 3),
        (0, 5),
        (1, 4),
        (2, 4),
        (3, 4),
    }


def test_hops_follow_paths_of_any_length():
    links = ALONG_A_LINE == 1
    links[3, 4] = links[4, 3] = False
    assert hops_from(np.arange(6) == 0, links).tolist() == [0, 1, 2, 3, -1, -1]


@given(st.integers(0, 999), st.integers(8, 60))
def test_links_need_range_and_terminals_and_the_reward_follows_the_share(seed, aircraft):
    env, rng = make(aircraft, 2, cooperation=0.3), np.random.default_rng(seed)
    env.reset_arrays(seed)
    for _ in range(5):
        distances = np.linalg.norm(env.positions - env.positions[:, None], axis=2)
        flying = env.present & ~env.is_station
        step = env.step_arrays(rng.integers(5, size=(aircraft + 2, 3)))
        assert env.links.sum(axis=1).max() <= 3
        assert (distances[env.links] <= RANGE + 1e-3).all()
        assert step.rewards[flying].mean() == pytest.approx(step.metrics["connected"])
        assert step.rewards[0] == pytest.approx(step.metrics["connected"])


def test_the_array_and_dict_apis_play_the_same_episode():
    arrays, dicts = make(max_steps=60), make(max_steps=60, face="dicts")
    codec, rng = ObservationCodec(canonical(arrays.observation_space, "")), np.random.default_rng(0)
    arrays.reset_arrays(5)
    dicts.reset(seed=5)
    departed = set()
    for _ in range(60):
        actions, before = rng.integers(6, size=(18, 3)), dict(dicts.ids)
        step = arrays.step_arrays(actions)
        seen, rewards, terminated, truncated, _ = dicts.step(
            {a: actions[s] for s, a in before.items()}
        )
        assert rewards == {agent: step.rewards[seat] for seat, agent in before.items()}
        assert all(observation in dicts.observation_space for observation in seen.values())
        assert not departed & set(seen)
        departed |= set(terminated)
        np.testing.assert_array_equal(
            codec.encode(list(seen.values()), str),
            codec.encode(step.observations, str, np.array(list(dicts.ids))),
        )
    assert truncated["__all__"]
    assert len(departed) > 5
    assert dicts.flights > 20


def connected(env, choose):
    observations, shares = env.reset(seed=0)[0], []
    for _ in range(15):
        observations, *_, infos = env.step({a: choose(each) for a, each in observations.items()})
        shares.append(infos["__common__"]["connected"])
    return np.mean(shares)


@pytest.mark.parametrize(("aircraft", "stations"), [(8, 2), (460, 40)])
def test_greedy_beats_random_at_any_size(aircraft, stations):
    env = make(aircraft, stations, face="dicts")
    env.action_space.seed(0)
    assert connected(env, greedy) > connected(env, lambda _: env.action_space.sample()) + 0.3


def test_a_frame_shows_each_station_where_it_stands():
    connected(dicts := make(face="dicts"), greedy)
    env = dicts.network
    frame = env.render()
    x, y = np.rint(env.positions[0] / env.side * 479).astype(int)
    assert (frame.shape, frame.dtype) == ((480, 480, 3), np.uint8)
    assert frame[479 - y, x].tolist() == [250, 200, 70]
    assert len(np.unique(frame.reshape(-1, 3), axis=0)) == 5
