"""Arguments that the environment would ignore, and wrappers that no checkpoint holds."""

import pytest

from harness import ConfigError, check, evaluate
from harness.probing.probe import probe_env
from tests.backends.support import settings
from tests.support import case, experiment, write

READS = case("arguments.py:Reads")
WAYS = ["directly", "merged", "copy", "deepcopy", "items"]


@pytest.mark.parametrize("how", WAYS)
def test_a_misspelt_key_is_refused_however_the_dict_is_read(how):
    args = {"how": how, "max_steps": 3, "weather": {"wind": 1}}
    layout = probe_env(experiment(READS, args))
    assert not layout.refusals + layout.notes
    args = args | {"max_step": 3, "weather": {"wind": 1, "wnd": 1}}
    first, second = probe_env(experiment(READS, args)).refusals
    assert first.startswith("env.args.max_step would be") and first.endswith("mean max_steps?")
    assert second.startswith("env.args.weather.wnd would be") and second.endswith("mean wind?")


def test_a_key_is_not_excused_by_an_attribute_that_only_has_its_name(tmp_path):
    code = """
from gymnasium import Env, spaces

class Short(Env):
    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, config):
        self.length = dict(config).get("lengths", 1)
        {}

    def reset(self, *, seed=None, options=None):
        return 0, dict()

    def step(self, action):
        return 0, self.length, True, False, dict()
"""
    for name, line, refusals in (("plain", "", 1), ("sets", "vars(self).update(config)", 0)):
        file = write(tmp_path, code.format(line), f"{name}.py")
        assert len(probe_env(experiment(f"{file}:Short", {"length": 2})).refusals) == refusals


def test_a_misspelt_keyword_that_a_function_swallows_is_refused():
    source = case("arguments.py:with_keywords")
    assert not probe_env(experiment(source, {"max_steps": 3})).refusals
    assert "mean max_steps?" in probe_env(experiment(source, {"maxsteps": 3})).refusals[0]


@pytest.mark.parametrize(
    ("args", "is_refused"),
    [({"gust": 1}, False), ({"bonus_0": 1}, False), ({"speed": 1}, True), ({"colour": 1}, True)],
)
def test_a_key_that_is_read_only_later_is_not_refused(args, is_refused):
    assert bool(probe_env(experiment(READS, args)).refusals) == is_refused


@pytest.mark.parametrize(
    ("override", "home"),
    [
        ("search.space={env.args.max_step: {grid: [1, 2]}}", "env.args"),
        ("env.randomize={max_step: {randint: [1, 5]}}", "env.randomize"),
        ("curriculum.stages=[{until: 1}, {args: {max_step: 2}}]", "curriculum.stages.1.args"),
        ("evaluation.args={max_step: 2}", "evaluation.args"),
    ],
)
def test_a_misspelt_key_is_refused_wherever_it_is_written(tmp_path, override, home):
    with pytest.raises(ConfigError, match=f"{home}.max_step would be ignored"):
        check(write(tmp_path, {"env": {"source": READS}}), overrides=[override])


def test_evaluate_refuses_a_misspelt_key_of_its_own_but_not_of_the_run(build, save):
    run = save(build(settings("arguments.py:Reads", args={"colour": 1})))
    assert "colour would be ignored" in evaluate(run, episodes=1)["warnings"][0]
    with pytest.raises(ConfigError, match="mean max_steps"):
        evaluate(run, episodes=1, overrides=["env.args.max_step=2"])


@pytest.mark.parametrize(
    ("source", "wrapper", "is_refused"),
    [
        (READS, "gymnasium.wrappers:NormalizeObservation", True),
        (READS, "gymnasium.wrappers:NormalizeReward", True),
        (READS, case("arguments.py:Centred"), True),
        (case("arguments.py:normalized_worlds"), "gymnasium.wrappers.vector:DictInfoToList", True),
        (READS, case("arguments.py:Standardized"), True),
        (READS, case("arguments.py:Smoothed"), False),
        (READS, case("arguments.py:Noisy"), False),
        (READS, case("arguments.py:frozen"), False),
        (READS, "gymnasium.wrappers:RecordEpisodeStatistics", False),
    ],
    ids=lambda each: str(each).rpartition(":")[2],
)
def test_only_a_wrapper_that_learns_statistics_is_refused(source, wrapper, is_refused):
    layout = probe_env(experiment(env={"source": source, "wrappers": [wrapper]}))
    assert ["env.normalize: true" in each for each in layout.refusals] == (
        [True] if is_refused else []
    )
