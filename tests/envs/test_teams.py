"""Agent ids, team rewards, time limits, a team's observations side by side, and Gymnasium teams."""

import numpy as np
import pytest

from harness import ConfigError
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv, normalizers_for
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.actor import RandomActor
from harness.probing.probe import probe_env
from harness.sampling.collector import Collector
from tests.support import case, experiment

EACH = {"a": {"agents": ["a", "late"]}, "b": {"agents": "b"}}
CENTRAL = {"critic": "central"}


def play(source, steps, envs=1, env=None, **settings):
    """Each policy's rollout from random play, and the episode statistics."""
    source = case(f"learning.py:{source}") if source.istitle() and source.isalpha() else source
    settings = experiment(env={"source": source} | (env or {}), **settings)
    layout, rng = probe_env(settings), np.random.default_rng(0)
    normalizers = normalizers_for(settings, layout, learning=True)
    vector_env = MultiAgentVectorEnv(
        make_envs(settings, range(envs)), layout, settings, normalizers=normalizers
    )
    actors = {name: RandomActor(policy.actions, rng) for name, policy in layout.policies.items()}
    collector = Collector(vector_env, actors, settings, record=True)
    for index in range(envs):
        vector_env.reset(index, index)
    collector.run(steps)
    return {
        name: each.columns for name, each in collector.flush().items()
    }, vector_env.episode_stats


@pytest.mark.parametrize(("kind", "share"), [("sum", 1), ("mean", 0.5)])
def test_an_agent_learns_from_the_teams_rewards_even_while_it_waits(kind, share):
    rollouts, stats = play("Shifts", 16, 2, {"team_reward": kind}, policies=EACH)
    assert rollouts["a"]["rewards"].tolist() == [11 * n * share for n in (1, 2, 3, 4)] * 4
    assert rollouts["b"]["rewards"].tolist() == [110 * share] * 4
    assert [each.returns for each in stats.episodes] == [{"a": 10, "b": 100}] * 4


def test_the_previous_reward_stays_the_agents_own_as_it_is_in_an_export():
    model = {"rnn": "gru", "lstm_use_prev_reward": True}
    rollouts, _ = play("Shifts", 4, 1, {"team_reward": "sum"}, policies=EACH, model=model)
    assert rollouts["a"]["obs"][:, 1].tolist() == [0, 1, 2, 3]


def test_in_an_array_environment_an_agent_that_stays_earns_the_whole_return():
    arrays, stats = play("airnet", 10, 1, {"team_reward": "sum", "args": {"max_steps": 10}})
    station = arrays["shared"]["rewards"][:10]
    assert station.sum() == pytest.approx(stats.episodes[0].total) and station.any()


@pytest.mark.parametrize(
    ("limit", "column"), [("bootstrap", "truncateds"), ("terminal", "terminateds")]
)
def test_a_time_limit_may_be_terminal_but_the_end_of_a_batch_never_is(limit, column):
    rollouts, _ = play("Shifts", 6, 1, {"time_limit": limit}, policies=EACH)
    a = rollouts["a"]
    assert a[column][3] and (a["truncateds"] ^ a["terminateds"]).tolist() == [0, 0, 0, 1, 0, 1]
    assert a["truncateds"][5]


def test_each_row_ends_with_its_own_agents_id_though_slots_are_reused():
    rollouts, _ = play("Shifts", 40, 3, {"agent_id": True})
    rows = rollouts["shared"]["obs"]
    np.testing.assert_array_equal(rows[:, 1:], np.c_[rows[:, 0] < 200, rows[:, 0] >= 200])


def test_an_id_outside_the_closed_set_is_named():
    with pytest.raises(ConfigError, match=r"agent late is not among the 2 .* env.agent_id: false"):
        play("Shifts", 4, 1, {"agent_id": True, "args": {"late_from_episode": 1}})


def test_an_external_environments_ids_are_its_listed_agents():
    env = {"source": "external", "agent_id": True}
    env |= {"observation_space": {"discrete": 2}, "action_space": {"discrete": 2}}
    layout = probe_env(experiment(env=env, policies={"p": {"agents": ["y", "x"]}}))
    assert layout.policies["p"].agent_ids == ("x", "y")
    with pytest.raises(ConfigError, match=r"List them in policies.shared.agents"):
        probe_env(experiment(env=env))


def test_a_fixed_teams_critic_sees_everyones_latest_observation_side_by_side():
    rollouts, stats = play("Shifts", 16, 2, model=CENTRAL)
    states = rollouts["shared"][GLOBAL_STATE]
    of_a = states[rollouts["shared"]["obs"][:, 0] < 200]
    assert of_a.tolist() == [[100 + n, 200] for n in range(4)] * 4
    assert not stats.agents_outside_team


@pytest.mark.parametrize("env", [{"global_state": "mean"}, {"args": {"late_from_episode": 1}}])
def test_the_critic_gets_the_mean_if_it_is_asked_for_or_agents_join(env):
    rollouts, _ = play("Shifts", 1, 1, env, model=CENTRAL)
    np.testing.assert_allclose(rollouts["shared"][GLOBAL_STATE][0], [150, np.log(3)])


def test_an_agent_that_joins_a_team_that_seemed_fixed_is_counted():
    _, stats = play("Shifts", 400, 1, {"args": {"late_from_episode": 91}}, model=CENTRAL)
    assert stats.agents_outside_team == 10


def test_the_critics_view_of_a_scripted_policy_is_normalised():
    policies = {"a": {"agents": "a"}, "b": {"agents": "b", "fixed": "random"}}
    rollouts, _ = play("Shifts", 8, 1, {"normalize": True}, policies=policies, model=CENTRAL)
    assert rollouts["a"][GLOBAL_STATE][4:, 1].tolist() == [0] * 4


def test_gymnasium_dicts_by_agent_are_agents_and_their_one_info_counts_once():
    rollouts, stats = play("Cells", 10, policies="per_agent")
    assert [each.returns for each in stats.episodes] == [{"0": 5, "1": 5}] * 2
    assert rollouts["1"]["truncateds"].tolist() == [0, 0, 0, 0, 1] * 2
    assert stats.infos.means() == {"load": 3}


def test_gymnasium_tuples_by_agent_have_their_own_spaces_flags_and_masks():
    rollouts, stats = play("Pair", 20, policies="per_agent")
    assert [each.returns for each in stats.episodes] == [{"agent_0": 1, "agent_1": 40}] * 10
    assert [rollouts[name]["obs"].shape for name in sorted(rollouts)] == [(10, 2), (20, 3)]


def test_tuple_spaces_with_one_reward_are_still_one_agent():
    rollouts, stats = play("Pair", 4, env={"args": {"is_one_agent": True}}, policies="per_agent")
    assert list(rollouts) == ["agent"] and stats.episodes[0].total == 6


@pytest.mark.parametrize(
    ("source", "agents", "length"),
    [
        ("lbforaging:Foraging-8x8-2p-2f-coop-v3", 2, 50),
        ("rware:rware-tiny-2ag-v2", 2, 500),
    ],
)
def test_the_fields_benchmarks_need_no_glue(source, agents, length):
    # `Cells` stands in for mobile-env, whose wheel has a `tests` package that would hide ours.
    rollouts, stats = play(source, length, env={"agent_id": True}, model=CENTRAL)
    assert [each.length for each in stats.episodes] == [length]
    columns = rollouts["shared"]
    assert columns["rewards"].shape == (agents * length,)
    assert columns["rewards"].sum() == pytest.approx(stats.episodes[0].total, rel=1e-4)
    assert columns[GLOBAL_STATE].shape[1] == agents * (columns["obs"].shape[1] - agents)


def test_under_pbt_a_critic_whose_team_may_change_gets_the_mean():
    search = {"scheduler": "pbt", "space": {"env.args.agents": {"choice": [2, 4]}}}
    source = case("learning.py:Bit")
    assert probe_env(experiment(source, model=CENTRAL)).is_fixed_team
    assert not probe_env(experiment(source, model=CENTRAL, search=search)).is_fixed_team


def test_the_step_that_tells_a_team_apart_is_seeded():
    settings = experiment("lbforaging:Foraging-8x8-2p-2f-coop-v3")
    boards = [each.env.unwrapped.field.tobytes() for each in make_envs(settings, range(3))]
    assert len(set(boards)) == 1
