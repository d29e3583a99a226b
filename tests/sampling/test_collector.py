"""The collector against a plain loop over what the environment logged."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.envs.factory import adapter_for
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.learning.advantages import with_advantages
from harness.learning.horizon import Horizon
from harness.learning.learner import NEXT_VALUES
from harness.models.actor import ActorOutput
from harness.probing.probe import probe_env
from harness.sampling import rollout as c
from harness.sampling.collector import Collector
from tests.cases.scripted import AGENTS, EVENTS, Scripted, ScriptedArrays, number_of
from tests.support import case, experiment

RATES = {"a": (0.9, 0.8), "b": (0.5, 1.0)}
SETTINGS = experiment(
    case("scripted.py:Scripted"),
    {"pays_late": False},
    model={"max_seq_len": 3},
    policies={
        name: {"agents": f"{name}_*", "training": {"gamma": gamma, "lambda_": lambda_}}
        for name, (gamma, lambda_) in RATES.items()
    },
)
LAYOUT = probe_env(SETTINGS)


class Summing:
    """Its recurrent state sums what it has seen."""

    initial_state = (np.ones(1, np.float32),)

    def __init__(self, width=2):
        self.width, self.calls = width, 0

    def act(self, rows, state, explore, extras):
        self.calls += 1
        actions, zeros = (
            np.zeros((len(rows), self.width), np.int64),
            np.zeros(len(rows), np.float32),
        )
        return ActorOutput(actions, zeros, zeros[:, None], [state[0] + rows[:, 1:2]])


def evaluated(rollout):
    """As a learner would, with a value that depends on that state and on the observation."""
    table, is_final = rollout.with_final_rows()
    sequences = np.split(table.columns[c.OBS][:, 1], table.seq_lens.cumsum()[:-1])
    pairs = zip(table.states[0], sequences, strict=True)
    values = np.concatenate([(state + seen.cumsum()) * seen for state, seen in pairs])
    return {c.VALUES: values[~is_final], NEXT_VALUES: np.roll(values, -1)[~is_final]}


def start(vector_env, actors, settings):
    for index in range(vector_env.size):
        vector_env.reset(index, index)
    return Collector(vector_env, actors, settings, record=True)


def transitions(log):
    """For each observation that was acted on: its outcome, and which log entry brought it."""
    found, living = {}, {}
    for index, (seen, rewards, endings, over) in enumerate(log):
        for agent, last_step in list(living.items()):
            last_step["reward"] += rewards.get(agent, 0)
            ending = endings.get(agent, over)
            if agent in seen or ending:
                last = seen.get(agent, last_step["seen"])
                memory = last_step["state"] + last_step["seen"][1]
                found[number_of(last_step["seen"])] = last_step | {
                    "answered": index,
                    "value": memory * last_step["seen"][1],
                    "next_value": 0 if ending == "terminate" else (memory + last[1]) * last[1],
                    "terminated": ending == "terminate",
                    "next": None if ending else number_of(last),
                }
                living[agent] = {"seen": last, "reward": 0, "state": memory, "policy": agent[0]}
                if ending:
                    del living[agent]
        for agent in set(seen) - set(living) - set(endings) if not over else ():
            living[agent] = {"seen": seen[agent], "reward": 0, "state": 1.0, "policy": agent[0]}
    return found


def advantage(number, rows):
    """The sum of (gamma * lambda) ** k * delta, as far as the trajectory lies in these rows."""
    total, weight = 0.0, 1.0
    while number in rows:
        row = rows[number]
        gamma, lambda_ = RATES[row["policy"]]
        total += weight * (row["reward"] + gamma * row["next_value"] - row["value"])
        number, weight = row["next"], weight * gamma * lambda_
    return total


def assert_matches(rollout, rows, policy):
    training = SETTINGS.settings_of(policy).training
    rollout = with_advantages(
        rollout, evaluated(rollout), "PPO", training, Horizon().discounts(training, "PPO")
    )
    numbers = [number_of(row) for row in rollout.columns[c.OBS]]
    assert sorted(numbers) == sorted(rows)
    ends = [rows[n]["next"] not in rows for n in numbers]
    expected = {
        c.REWARDS: [rows[n]["reward"] for n in numbers],
        c.VALUES: [rows[n]["value"] for n in numbers],
        c.TERMINATED: [rows[n]["terminated"] for n in numbers],
        c.TRUNCATED: [
            end and not rows[n]["terminated"] for n, end in zip(numbers, ends, strict=True)
        ],
        c.VALUE_TARGETS: [advantage(n, rows) + rows[n]["value"] for n in numbers],
    }
    for key, values in expected.items():
        np.testing.assert_allclose(rollout.columns[key], values, atol=1e-4, err_msg=key)
    lengths, states = [], []
    for index, number in enumerate(numbers):
        if index == 0 or ends[index - 1] or lengths[-1] == 3:
            lengths.append(0)
            states.append(rows[number]["state"])
        lengths[-1] += 1
        assert ends[index] or numbers[index + 1] == rows[number]["next"]
    assert rollout.seq_lens.tolist() == lengths
    np.testing.assert_allclose(rollout.states[0][:, 0], states, atol=1e-5)


moves = st.tuples(st.sampled_from(("see", "see", "skip", *EVENTS)), st.sampled_from((0, 1, -0.5)))
steps = st.lists(st.fixed_dictionaries(dict.fromkeys(AGENTS[1:], moves)), min_size=2, max_size=9)
scripts = st.lists(
    st.tuples(steps, st.sampled_from(("terminate", "truncate"))), min_size=1, max_size=2
)


@pytest.mark.parametrize("face", [Scripted, ScriptedArrays])
@given(
    st.lists(scripts, min_size=1, max_size=3),
    st.lists(st.integers(1, 17), min_size=1, max_size=5),
    st.booleans(),
)
def test_any_schedule_of_joins_exits_turns_and_cuts(face, schedules, cuts, whole):
    envs = [
        face(script, first_number=10_000 * n, pays_late=False) for n, script in enumerate(schedules)
    ]
    vector_env = MultiAgentVectorEnv([adapter_for(env) for env in envs], LAYOUT, SETTINGS)
    sampler = start(vector_env, {name: Summing() for name in RATES}, SETTINGS)
    for cut in cuts:
        known = [len(env.log) for env in envs]
        sample, episode_stats = (
            sampler.sample(cut, whole_episodes=whole),
            vector_env.episode_stats.drain(),
        )
        assert episode_stats.env_steps >= cut if whole else episode_stats.env_steps == cut
        assert not whole or all(env.now == 0 for env in envs)
        for name in RATES:
            rows = {
                number: row
                for env, first in zip(envs, known, strict=True)
                for number, row in transitions(env.log).items()
                if row["answered"] >= first and row["policy"] == name
            }
            assert (name in sample) == bool(rows)
            if rows:
                assert_matches(sample[name], rows, name)


def airnet(envs, **args):
    settings = experiment("airnet", args)
    vector_env, actor = (
        MultiAgentVectorEnv(make_envs(settings, range(envs)), probe_env(settings), settings),
        Summing(3),
    )
    return start(vector_env, {"shared": actor}, settings), vector_env, actor


def test_one_forward_pass_serves_all_agents_and_environments():
    sampler, _, actor = airnet(4)
    assert len(sampler.sample(40, whole_episodes=False)["shared"]) > 600
    assert actor.calls == 10


def test_memory_stays_flat_while_ever_new_ids_come_and_go(monkeypatch):
    sampler, vector_env, _ = airnet(1, aircraft=8, max_steps=3, face="dicts")
    monkeypatch.setattr(vector_env.env_batch._validator, "_MAX_CACHED_AGENTS", 50)
    sizes = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(60):
            sampler.sample(6, whole_episodes=False)
            vector_env.episode_stats.drain()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 names that were looked up.
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert vector_env.adapters[0].env.flights > 1900
    # Keeping a single string for each id would take more.
    assert sizes[1] - sizes[0] < 40_000
