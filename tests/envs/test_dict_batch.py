"""Dicts by agent id, whose agents stay the same from step to step and are read in bulk."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from harness.envs.factory import adapter_for
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import Actions
from harness.errors import EnvError
from harness.models.actor import RandomActor
from harness.probing.probe import probe_env
from harness.sampling import rollout as c
from harness.sampling.collector import Collector
from harness.spaces.masks import MASK
from tests.support import experiment

AGENTS, LENGTH = ("a_0", "b_1", "a_2", "b_3", "a_4"), 6


class Thrifty:
    """It writes over one set of arrays and dicts. An agent sees its number and the step's."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(3)

    def __init__(self, spoil=None):
        self.spoil, self.seen, self.masks = spoil, np.zeros((5, 2)), np.zeros((5, 3), bool)
        self.observations = dict(zip(AGENTS, self.seen, strict=True))
        self.infos = {agent: {MASK: mask} for agent, mask in zip(AGENTS, self.masks, strict=True)}
        self.rewards, self.ends = dict.fromkeys(reversed(AGENTS)), {}

    def reset(self, *, seed=None, options=None):
        self.move_to(0)
        return self.observations, self.infos

    def step(self, actions):
        self.move_to(self.time + 1)
        for number, agent in enumerate(AGENTS):
            self.rewards[agent] = np.float32(100 * actions[agent] + 10 * number + self.time)
        self.ends["__all__"] = self.time == LENGTH
        if self.spoil and self.time == 4:
            self.spoil(self)
        return self.observations, self.rewards, {}, self.ends, self.infos

    def move_to(self, time):
        self.time, self.seen[:, 0], self.seen[:, 1] = time, range(5), time
        self.masks[:] = (self.seen.sum(axis=1) % 3)[:, None] == range(3)


SETTINGS = experiment(
    env={"source": f"{__name__}:Thrifty", "normalize": False},
    policies={name: {"agents": f"{name}_*"} for name in "ab"},
)


def sample(*envs):
    layout, rng = probe_env(SETTINGS), np.random.default_rng(0)
    vector_env = MultiAgentVectorEnv(list(map(adapter_for, envs)), layout, SETTINGS)
    for index in range(len(envs)):
        vector_env.reset(index)
    actors = {name: RandomActor(each.actions, rng) for name, each in layout.policies.items()}
    collector = Collector(vector_env, actors, SETTINGS, record=True)
    return collector.sample(2 * LENGTH * len(envs), whole_episodes=False)


def test_each_policy_of_a_group_reads_its_previous_reward_in_its_own_unit():
    layout = probe_env(SETTINGS)
    for name, unit in (("a", 1.0), ("b", 1e4)):
        layout.change(name, previous_reward=True, reward_unit=unit)
    env = MultiAgentVectorEnv([adapter_for(Thrifty())], layout, SETTINGS, groups=[("a", "b")])
    env.reset(0)
    env.step([0], {"a": Actions(env.poll()["a"].slots, np.zeros((5, 1), np.int64))})
    read = env.poll()["a"].observations[:, -1]
    np.testing.assert_allclose(read, [1, 11e-4, 21, 31e-4, 41], rtol=1e-6)


def test_an_environment_may_write_over_its_arrays_and_dicts():
    for name, rollout in sample(Thrifty(), Thrifty()).items():
        numbers, times = rollout.columns[c.OBS].T
        assert {AGENTS[int(number)][0] for number in numbers} == {name}
        assert times.tolist() == [*range(LENGTH)] * {"a": 12, "b": 8}[name]
        allowed = (numbers + times) % 3
        np.testing.assert_array_equal(rollout.columns[c.ACTIONS][:, 0], allowed)
        rewards = 100 * allowed + 10 * numbers + times + 1
        np.testing.assert_array_equal(rollout.columns[c.REWARDS], rewards)
        assert set(rollout.final_inputs[c.OBS][:, 1]) == {LENGTH}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env: env.rewards.update(a_2=float("nan")), "reward is NaN"),
        (lambda env: env.rewards.update(a_2=None), "reward is None, not a number"),
        (lambda env: env.seen[2].fill(np.nan), "observation holds NaN"),
        (lambda env: env.observations.update(a_2=np.zeros(3)), r"observation has shape \(3,\)"),
        (lambda env: env.observations.update(a_0=[0, 0], a_2=[[0, 0]]), "observation has shape"),
        (lambda env: env.masks[2].fill(False), "action_mask allows nothing"),
        (lambda env: env.infos["a_2"].update({MASK: [1, 1]}), r"action_mask is \[1, 1\], but"),
    ],
)
def test_a_fault_in_the_middle_of_an_episode_names_its_agent_and_step(spoil, message):
    with pytest.raises(EnvError, match=f"Agent a_2, step 4: {message}"):
        sample(Thrifty(), Thrifty(spoil))
