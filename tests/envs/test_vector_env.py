"""Action masks, scripted policies, the critic's global state and the normaliser."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scipy.stats import zmap, zscore

from harness import ConfigError
from harness.envs import Repeated
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.global_state import MeanPooledState
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd, StackedNormalizer
from harness.envs.vector.timestep import FIRST, TERMINATED, TimeSteps
from harness.probing.probe import probe_env
from harness.spaces.encoders import RepeatedSpan
from harness.spaces.masks import MASK
from harness.spaces.observations import ObservationCodec
from tests.backends.support import settings as small
from tests.support import case, experiment


def test_a_mask_that_allows_nothing_names_the_agent():
    with pytest.raises(ConfigError, match="Agent a_0, step 0: action_mask allows nothing for part"):
        probe_env(experiment(case("teamwork.py:Locked"), {"allow_nothing": True}))


WRONG_SIZED_MASK = """
from tests.cases.tasks import Steady
class Env(Steady):
    def step(self, actions):
        return *super().step(actions)[:4], {"a_0": {"action_mask": [1, 1, 1]}}
"""


def test_a_mask_of_the_wrong_size_is_a_warning_only_in_a_stored_run(tmp_path):
    (tmp_path / "wrong_size.py").write_text(WRONG_SIZED_MASK)
    env = {"source": f"{tmp_path}/wrong_size.py:Env"}
    layout = probe_env(experiment(env=env | {"is_lenient": True}))
    assert layout.policies["shared"].masked is False
    assert "needs 2 flags" in layout.notes[0]
    with pytest.raises(ConfigError, match=r"Agent a_0, step 1: action_mask is \[1, 1, 1\]"):
        probe_env(experiment(env=env))


@pytest.mark.parametrize("face", ["arrays", "dicts"])
def test_airnet_masks_its_padding_and_a_scripted_policy_gets_raw_observations(face):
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


def test_a_scripted_action_outside_the_space_is_named():
    policies = {"a": {"agents": "a_*"}, "b": {"agents": "b_*", "fixed": case("teamwork.py:stray")}}
    with pytest.raises(ConfigError, match=r"policies.b.fixed gave 7 for agent b_0"):
        probe_env(experiment(case("teamwork.py:Duel"), policies=policies))


class Costly:
    """Each of its methods moves a clock on by another amount."""

    observation_space, action_space, now = Box(0, 1, (1,)), Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        Costly.now += 1
        return {"a": [0.0]}, {}

    def step(self, actions):
        return {"a": [0.0]}, {"a": 0.0}, {"__all__": True}, {}, {}

    def action_masks(self, agent):
        Costly.now += 10
        return [True, True]

    def state(self):
        Costly.now += 100
        return np.zeros(1, np.float32)


def test_an_environments_time_includes_its_state_and_its_masks(monkeypatch):
    settings = experiment(f"{__name__}:Costly", model={"critic": "central"})
    vector_env = MultiAgentVectorEnv(make_envs(settings, [0]), probe_env(settings), settings)
    clock = SimpleNamespace(perf_counter=lambda: Costly.now)
    monkeypatch.setattr("harness.envs.vector.batch.time", clock)
    vector_env.reset(0, 0)
    assert vector_env.episode_stats.env_seconds == 111


def test_the_pooled_state_averages_the_active_agents_of_each_environment():
    pool = MeanPooledState(probe_env(experiment(case("tasks.py:Steady"))), 2)

    def pooled_after(slots, envs, step_types, values):
        columns = map(np.array, (slots, envs, step_types, [0.0] * len(slots)))
        return pool({"shared": TimeSteps(*columns, np.array(values, np.float32)[:, None])})

    first = pooled_after([0, 1, 2], [0, 0, 1], [FIRST] * 3, [1, 3, 10])
    np.testing.assert_allclose(first, [[2, np.log(3)], [10, np.log(2)]])
    np.testing.assert_allclose(pooled_after([0], [0], [TERMINATED], [5])[0], [4, np.log(3)])
    np.testing.assert_allclose(
        pooled_after([0], [1], [FIRST], [20]), [[3, np.log(2)], [15, np.log(3)]]
    )


def test_runners_statistics_merge_into_those_of_all_their_observations():
    rows = np.random.default_rng(0).normal(50, 3, (90, 2))
    total, runners = RunningMeanStd.none(2), [Normalizer(2, learning=True) for _ in range(2)]
    for index, part in enumerate(np.split(rows, 6)):
        runner = runners[index % 2]
        runner.shared = total
        runner(part[:4])
        runner(part[4:])
        total += runner.drain()
    expected = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    np.testing.assert_allclose(total.standardise(rows), expected, atol=1e-5)


def test_settled_statistics_stay_fixed_for_a_batch_and_then_count_all_its_rows():
    rng, runner = np.random.default_rng(0), Normalizer(40, learning=True)
    earlier, batch = rng.normal(1.7e9, 3, (1000, 40)), rng.normal(1.7e9 + 4, 2, (900, 40))
    runner.shared = RunningMeanStd.of(earlier)
    scaled = np.vstack([runner(part) for part in np.split(batch, 30)])
    np.testing.assert_allclose(scaled, zmap(batch, earlier), atol=1e-4)
    stats = runner.drain()
    assert stats.count == 900
    np.testing.assert_allclose(stats.standardise(batch), zscore(batch), atol=1e-4)


def test_constant_features_are_zero_however_many_rows_are_counted_at_once():
    rows = np.tile(np.random.default_rng(0).random(3), (9000, 1))
    alone, *members = (Normalizer(3, learning=True) for _ in range(3))
    for scaled in (alone(rows), StackedNormalizer(members)(rows, np.arange(len(rows)) % 2)):
        np.testing.assert_allclose(scaled, 0, atol=0.003)


@pytest.mark.parametrize("policies", ["shared", "per_agent"])
def test_observations_that_were_sampled_ahead_count_once_in_the_next_batch(build, policies):
    config = small("tasks.py:Varied", train_batch_size=20) | {"policies": policies}
    config["env"]["normalize"] = True
    found = []
    for steps_ahead in (8, 0):
        trainer = build(config, paths="planned", envs_per_runner=2)
        worker, weights = trainer.runners.local_worker, trainer.policy_weights()
        worker.sample(20, weights)
        worker.sample_ahead(steps_ahead)
        stats = worker.sample(20, weights).observation_stats
        found.append(np.stack([each.table() for each in stats.values()]))
    assert found[1][:, 0].min() >= 10
    np.testing.assert_allclose(*found, atol=1e-9)


def test_a_lists_items_are_normalised_alike_by_those_that_were_present():
    space = Dict(items=Repeated(Box(-np.inf, np.inf, (1,)), 3), own=Box(-np.inf, np.inf, (1,)))
    codec, lists = ObservationCodec(space), [[10], [20, 30], [], [40, 50, 60]]
    rows = codec.encode([{"items": np.c_[each], "own": [n]} for n, each in enumerate(lists)], str)
    scaled = Normalizer(codec.size, learning=True, lists=codec.lists)(rows)
    flags, items = scaled[:, 0:6:2], scaled[:, 1:6:2]
    np.testing.assert_array_equal(flags, rows[:, 0:6:2])
    np.testing.assert_allclose(items[flags == 1], zscore([10, 20, 30, 40, 50, 60]), atol=1e-5)
    np.testing.assert_allclose(scaled[:, 6], zscore([0, 1, 2, 3]), atol=1e-5)


@pytest.mark.parametrize("lists", [(), (RepeatedSpan(1, 7, 3),)], ids=["plain", "attended"])
def test_a_groups_normaliser_gives_what_each_policys_own_would(lists):
    rng = np.random.default_rng(0)
    own, members = ([Normalizer(7, learning=n < 2, lists=lists) for n in range(3)] for _ in "ab")
    settled = np.c_[rng.normal(50, 3, 1000), np.tile([[1, 40], [1, 60]], (500, 3))]
    own[1].shared = members[1].shared = RunningMeanStd.of(settled, lists)
    stacked = StackedNormalizer(members)
    for step in range(6):
        rows, whose = rng.normal(50, 3, (9, 7)), rng.integers(3, size=9)
        rows[:, 1::2] = rng.integers(2, size=(9, 3))
        scaled = stacked(rows, whose)
        for number in set(whose):
            expected = own[number](rows[whose == number])
            np.testing.assert_allclose(scaled[whose == number], expected, atol=1e-5)
        if step % 3 == 2:
            stacked.hand_back()
            for ours, theirs in zip(members, own, strict=True):
                np.testing.assert_allclose(ours.drain().table(), theirs.drain().table(), atol=1e-9)
