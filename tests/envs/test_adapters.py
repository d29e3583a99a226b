"""Environments of every supported API work without changes."""

import textwrap

import numpy as np
import pytest

from harness import ConfigError
from harness.envs.schedule import make_envs
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions
from harness.probing.probe import probe_env
from tests.support import case, experiment

TEMPLATE = """
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

class Base:
    observation_space = Dict(x=Box(-1, 1, (1,)))
    action_space = Discrete(2)

    def reset(self):
        self.now = 0
        return self.see()

    def step(self, actions):
        self.now += 1
        return self.see(), self.pay(), {"__all__": self.now == 50}, {}

    def see(self):
        return {agent: {"x": [0]} for agent in self.present()}

    def present(self):
        return ["ac_0", "bs_0"]

    def pay(self):
        return {}

"""


def source(folder, code):
    (folder / "mine.py").write_text(TEMPLATE + textwrap.dedent(code))
    return f"{folder}/mine.py:Mine"


def error_from(*args, **settings):
    with pytest.raises(ConfigError) as caught:
        probe_env(experiment(*args, **settings))
    return str(caught.value)


def play(settings, choose=lambda layout, step: 0):
    """Play one episode. Returns its time steps as (policy, type, reward, row), and its stats."""
    layout = probe_env(settings)
    vector_env = MultiAgentVectorEnv(make_envs(settings, [0]), layout, settings)
    seen, is_over = [], False
    vector_env.reset(0, seed=0)
    while True:
        actions = {}
        for name, each in vector_env.poll().items():
            seen += zip(
                [name] * len(each.step_types),
                each.step_types,
                each.rewards,
                each.observations,
                strict=True,
            )
            if len(slots := each.slots[each.step_types <= NEXT]):
                codec = layout.policies[name].actions
                action = choose(layout, vector_env.episode_stats.env_steps)
                actions[name] = Actions(
                    slots, np.full((len(slots), codec.width), action, codec.dtype)
                )
        if is_over:
            return seen, vector_env.episode_stats
        is_over = bool(vector_env.step([0], actions))


def test_gymnasium_by_id_tells_truncation_from_termination():
    seen, episode_stats = play(experiment("CartPole-v1", {"max_episode_steps": 3}))
    assert [kind for _, kind, _, _ in seen] == [FIRST, NEXT, NEXT, TRUNCATED]
    assert episode_stats.episodes[0].total == 3
    assert play(experiment("CartPole-v1"))[0][-1][1] == TERMINATED


def test_old_gym_with_four_values(tmp_path):
    code = """
    import gym

    class Mine(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

        def reset(self):
            return 0

        def step(self, action):
            return 1, np.array([2.5]), True, {"TimeLimit.truncated": True}
    """
    seen, _ = play(experiment(source(tmp_path, code)))
    assert [(kind, reward, row.tolist()) for _, kind, reward, row in seen] == [
        (FIRST, 0, [1, 0]),
        (TRUNCATED, 2.5, [0, 1]),
    ]


def test_pettingzoo_parallel_and_turn_based_forms_give_the_same_return():
    args = {"N": 2, "max_cycles": 4}
    parallel = play(experiment("mpe2.simple_spread_v4", args))[1].episodes[0]
    turns = play(experiment("mpe2.simple_spread_v4:env", args))[1].episodes[0]
    assert (parallel.length, turns.length) == (4, 8)
    assert parallel.total == pytest.approx(turns.total)
    assert parallel.total < 0


def test_a_turn_based_loser_gets_the_reward_for_its_last_move(tmp_path):
    # Moves 0 to 6 in order: the first player makes the diagonal 2, 4, 6.
    code = """
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils import BaseWrapper

    class Mine(BaseWrapper):
        def __init__(self):
            super().__init__(tictactoe_v3.env())
    """
    seen, episode_stats = play(
        experiment(source(tmp_path, code), policies="per_agent"), lambda _, step: step
    )
    endings = {name: reward for name, kind, reward, _ in seen if kind == TERMINATED}
    assert endings == episode_stats.episodes[0].returns == {"player_1": 1, "player_2": -1}
    assert episode_stats.agent_steps == 7


def test_previous_action_and_reward_follow_the_observation():
    model = {"rnn": "lstm", "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    rllib = {"environment": {"clip_rewards": 0.25}}
    settings = experiment("CartPole-v1", {"max_episode_steps": 2}, model=model, rllib=rllib)
    seen, episode_stats = play(settings, lambda _, step: step)
    assert [row[4:].tolist() for *_, row in seen] == [[0, 0, 0], [1, 0, 0.25], [0, 1, 0.25]]
    assert episode_stats.episodes[0].total == 2


def test_a_returning_agent_starts_a_new_trajectory():
    events = ["see", "see", "terminate", "skip", "see", "see"]
    steps = [{"a_0": (event, 1), "b_0": ("see", 0)} for event in events]
    settings = experiment(
        case("scripted.py:Scripted"), {"episodes": [(steps, "truncate")]}, policies="per_agent"
    )
    seen, episode_stats = play(settings)
    assert [(kind, reward) for name, kind, reward, _ in seen if name == "a_0"] == [
        *[(FIRST, 0), (NEXT, 1), (TERMINATED, pytest.approx(1 + 1 + 0.99))],
        *[(FIRST, 0), (TRUNCATED, 1)],
    ]
    assert (episode_stats.episodes[0].total, episode_stats.uncredited_rewards) == (5, 0)


def test_the_last_observation_survives_a_reset_that_reuses_its_array(tmp_path):
    code = """
    class Mine(Base):
        x = np.zeros(1)

        def see(self):
            self.x[0] = self.now / 100
            return {"ac_0": {"x": self.x}}
    """
    settings = experiment(source(tmp_path, code))
    vector_env = MultiAgentVectorEnv(make_envs(settings, [0]), probe_env(settings), settings)
    vector_env.reset(0)
    while vector_env.poll() and not vector_env.step([0], {}):
        pass
    vector_env.reset(0)
    assert vector_env.poll()["shared"].observations.tolist() == [[0.5], [0]]


def test_an_agent_that_comes_late_gives_its_policy_its_spaces(tmp_path):
    code = """
    class Mine(Base):
        def present(self):
            return ["ac_0", "bs_0"][: 1 + (self.now > 20)]

        def get_action_space(self, agent):
            return Discrete(5 if agent == "bs_0" else 2)
    """
    policies = {"ac": {"agents": "ac_*"}, "bs": {"agents": ["bs_0"]}}
    layout = probe_env(experiment(source(tmp_path, code), policies=policies))
    assert {name: each.actions.discrete_sizes for name, each in layout.policies.items()} == {
        "ac": [2],
        "bs": [5],
    }
    assert "bs_0 and ac_0 share the policy shared, but their action" in error_from(
        source(tmp_path, code)
    )


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (("ac_*", "zz_*"), "Agent bs_0 matches no policy"),
        (("*", "bs_*"), "Agent bs_0 matches the policies one and two"),
    ],
)
def test_an_agent_needs_exactly_one_policy(patterns, expected):
    policies = {"one": {"agents": patterns[0]}, "two": {"agents": patterns[1]}}
    message = error_from(policies=policies)
    assert expected in message
    assert message.endswith(f"\n  one: {patterns[0]}\n  two: {patterns[1]}")


def test_a_policy_without_agents_is_refused_or_warned_of(tmp_path):
    policies = {"all": {"agents": "??_*"}, "ships": {"agents": "ship_*"}}
    assert "policies.ships.agents (ship_*) matches none" in error_from(policies=policies)
    (note,) = probe_env(experiment(source(tmp_path, "Mine = Base"), policies=policies)).notes
    assert "ship_*" in note


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("def see(self): return {'ac_7': {'x': [np.nan if self.now == 3 else 0]}}",
         "Agent ac_7, step 3: observation.x holds NaN."),
        ("def pay(self): return {'bs_0': np.nan if self.now == 2 else 0}",
         "Agent bs_0, step 2: reward is NaN."),
        ("def pay(self): return {'bs_0': [1, 2]}", "reward is [1, 2], not a number"),
        ("def pay(self): return 1.0", "step() returned rewards 1.0, not a dict"),
        ("def step(self, actions): pass", "step() returned None"),
        ("def reset(self): pass", "reset() returned None"),
        ("action_space = None", "declares no action space for agent ac_0"),
        ("def present(self): return []", "No agent had an observation"),
    ],
)  # fmt: skip
def test_the_error_for_a_broken_environment_says_what_it_returned(tmp_path, body, expected):
    assert expected in error_from(source(tmp_path, f"class Mine(Base):\n    {body}"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            "observations={'x': np.array([[0], [np.nan]])}",
            "Agent b, step 1: observation.x holds NaN",
        ),
        ("observations={'x': np.zeros((3, 1))}", "observation.x has shape (3, 1), not (2, 1)"),
        ("observations={'y': np.zeros((2, 1))}", "observation must have the fields ['x']"),
        ("observations=X, rewards=np.array([0, np.inf])", "Agent b, step 1: reward is NaN or inf"),
        ("observations=X, acting=[True]", "acting has shape (1,), but there are 2 seats"),
    ],
)
def test_the_error_for_a_broken_array_environment_says_what_it_returned(tmp_path, change, expected):
    code = f"""
    from harness.envs import ArrayStep
    X = {{"x": np.zeros((2, 1))}}

    class Mine(Base):
        seats = ["a", "b"]
        def reset_arrays(self, seed): return ArrayStep(observations=X)
        def step_arrays(self, actions): return ArrayStep({change})
    """
    assert expected in error_from(source(tmp_path, code))


def test_the_users_exception_shows_their_frames_and_not_ours(tmp_path):
    message = error_from(source(tmp_path, "class Mine(Base):\n    def pay(self): return 1 / 0"))
    assert message.count("File ") == message.count("mine.py") == 2
    assert message.endswith("ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("signature", "size"),
    [
        ("config", "config['size'] + config.worker_index"),
        ("options=None", "options.get('size')"),
        ("size=1, other=2", "size"),
        ("**keywords", "keywords['size']"),
    ],
)
def test_arguments_go_as_a_dict_or_as_keywords(tmp_path, signature, size):
    code = f"""
    class Mine(Base):
        def __init__(self, {signature}):
            self.action_space = Discrete({size})
    """
    layout = probe_env(experiment(source(tmp_path, code), {"size": 7}))
    assert (layout.policies["shared"].actions.discrete_sizes, layout.notes) == ([7], [])


def test_an_argument_that_nothing_reads_is_reported(tmp_path):
    assert (
        "env.args.aircaft is not an argument of the environment. Did you mean aircraft?"
        in error_from(args={"aircaft": 3})
    )
    (text,) = probe_env(experiment(case("old_style_env.py:Relay"), {"max_step": 3})).refusals
    assert text.startswith("env.args.max_step would be ignored") and "mean max_steps?" in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/nowhere/env.py:E", "there is no file /nowhere/env.py"),
        ("env.py", "name the class or function too"),
        ("no_such_package.envs:E", "there is no module no_such_package"),
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("mpe2.simple_spread_v3", "Did you mean mpe2.simple_spread_v4?"),
        ("json", "has no parallel_env or env"),
        (case("tasks.py:Recal"), "has no Recal. Did you mean Recall?"),
    ],
)
def test_a_missing_source_is_named(name, expected):
    assert expected in error_from(name)


def test_attributes_that_only_look_like_a_list_of_agents_are_ignored(tmp_path):
    code = """
    class Mine(Base):
        seats, agents, possible_agents = 6, 2, [object()]
        action_space, action_spaces = None, {"ac_0": Discrete(2)}

        def get_action_space(self, agent):
            return Discrete(3)
    """
    layout = probe_env(experiment(source(tmp_path, code), policies="per_agent"))
    choices = {name: policy.actions.discrete_sizes for name, policy in layout.policies.items()}
    assert choices == {"ac_0": [2], "bs_0": [3]}


def test_a_file_named_like_a_standard_module_leaves_that_module_alone(tmp_path):
    (tmp_path / "random.py").write_text(TEMPLATE + "import random\nassert random.Random\n")
    assert probe_env(experiment(f"{tmp_path}/random.py:Base")).policies["shared"].agents == (
        "ac_0",
        "bs_0",
    )


def test_layers_that_the_spaces_have_no_use_for_are_refused():
    assert "no observation is an image" in error_from(model={"conv_filters": [[8, 3, 1]]})
    assert "holds a Repeated list" in error_from("CartPole-v1", model={"encoder": "attention"})
