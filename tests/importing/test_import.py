import json
import re
from importlib.util import find_spec

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness import ConfigError, check, config, import_experiment
from harness.runs.files import sources
from tests.support import CASES, write

OLD = CASES / "old_style_experiment.yaml"


def imported(tmp_path, content, name="old.yaml", **others):
    text, notes = import_experiment(write(tmp_path, content, name), **others)
    return yaml.safe_load(text), "\n".join(notes), config.load(write(tmp_path, text))


def test_every_key_of_the_old_file_is_translated_or_listed(tmp_path, cli):
    result = cli("import", OLD)
    (old,) = yaml.safe_load(OLD.read_text()).values()
    for key in {*old, *old["config"]} - {"config", "env_config"}:
        assert re.search(rf"\b{key}\b", result.stdout + result.stderr), key
    trials = config.load(write(tmp_path, result.stdout)).trials
    assert [trial.experiment.training.lr for trial in trials] == [1e-4, 5e-5, 5e-6]
    assert (trials[0].experiment.preset, trials[0].experiment.env.args) == (
        "rllib",
        {"max_steps": 20},
    )


def test_the_old_file_trains_with_one_epoch_and_minibatch_256(build, framework, tmp_path):
    ours = yaml.safe_load(import_experiment(OLD)[0]) | {"framework": framework}
    assert check(write(tmp_path, ours), overrides=["resources.gpu=none"])["notes"] == []
    report = build(ours, envs_per_runner=10).step().row()["policies"]["shared"]
    assert report["gradient_steps"] == -(-report["rows"] // 256)


def test_train_points_to_import(cli):
    result = cli("train", OLD)
    assert result.returncode == 2
    assert f"harness import {OLD}" in result.stderr


def test_a_params_json_of_ray_1(tmp_path):
    params = {
        "env": "<class 'lab.envs.Air'>",
        "env_config": {"size": {"grid_search": [1, 2]}, "radio": {"range": {"grid_search": [3]}}},
        "framework": "tf2",
        "vtrace": True,
        "gamma": 0.9,
        "lambda": 1.0,
        "lr": 0.1,
        "lr_schedule": [[0, 0.001], [100, 0]],
        "lerning_rate": 1,
        "train_batch_size": 500,
        "grad_clip": float("inf"),
        "observation_filter": "MeanStdFilter",
        "evaluation_interval": None,
        "evaluation_num_episodes": 10,
        "seed": 4,
        "model": {"lstm_cell_size": 256, "custom_model": "net", "fcnet_activation": "gelu"},
        "multiagent": {
            "policies": {
                "ac": [None, "Box", "Discrete", {"gamma": 0.5, "model": {"use_lstm": True}}],
                "bs.1": [None, "Box", "Discrete", {}],
            },
            "policies_to_train": ["ac"],
            "policy_mapping_fn": "<function <lambda> at 0x7f>",
        },
    }
    ours, notes, study = imported(tmp_path, json.dumps(params), "params.json")
    assert (ours["algorithm"], ours["framework"], ours["seeds"]) == ("APPO", "tensorflow", [4])
    assert ours["training"] == {
        "gamma": 0.9,
        "train_batch_size": 500,
        "grad_clip": None,
        "lr": [[0, 0.001], [100, 0]],
    }
    assert ours["policies"] == {
        "ac": {"agents": "ac*", "training": {"gamma": 0.5}, "model": {"rnn": "lstm"}},
        "bs_1": {"agents": "bs_1*", "trainable": False},
    }
    env = study.trials[1].experiment.env
    assert (env.source, env.normalize) == ("lab.envs:Air", True)
    assert env.args == {"size": 2, "radio": {"range": 3}}
    for expected in (
        r"Dropped lambda.\n.*only PPO reads it",
        r"Dropped lr.\n  lr_schedule overrules it",
        r"Dropped model.custom_model.\n.*FILE.py:CLASS",
        r"Dropped model.fcnet_activation.\n.*'gelu'",
        r"Dropped evaluation_num_episodes.\n.*evaluation.every",
        r"Dropped lerning_rate",
        r"To do: policies.ac.agents is a guess",
    ):
        assert re.search(expected, notes), expected


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_a_whole_config_of_todays_rllib(tmp_path, framework, algorithm):
    from ray.rllib.algorithms import appo, ppo
    from ray.tune.utils.util import SafeFallbackEncoder

    theirs = {"PPO": ppo.PPOConfig, "APPO": appo.APPOConfig}[algorithm]().environment("CartPole-v1")
    params = json.loads(json.dumps(theirs.training(gamma=0.7).to_dict(), cls=SafeFallbackEncoder))
    ours, notes, study = imported(tmp_path, json.dumps(params), "params.json")
    training = study.experiment.settings_of(None).training
    assert (ours["algorithm"], training.gamma, training.lr) == (algorithm, 0.7, theirs.lr)
    mentioned = set(re.findall(r"\w+", notes + json.dumps(ours)))
    assert {key for key, value in params.items() if value != {}} - mentioned == set()
    assert check(tmp_path / "experiment.yaml", overrides=[f"framework={framework}"])["notes"] == []


def old_file(config, **others):
    return {"x": {"run": "PPO", "env": "CartPole-v1", "config": config, **others}}


NEW_STACK = {"enable_rl_module_and_learner": True, "model": {"fcnet_hiddens": [9]}}
INF = float("inf")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model": {"fcnet_hiddens": []}}, {"fcnet_hiddens": []}),
        ({"model": {"fcnet_activation": None}}, {"fcnet_activation": "linear"}),
        ({"vf_clip_param": INF, "clip_param": INF}, {"vf_clip_param": None, "clip_param": 1e30}),
        ({"vf_clip_param": {"grid_search": [INF, 1]}}, {"vf_clip_param": None}),
        ({"minibatch_size": None, "kl_coeff": 0}, {"minibatch_size": None, "kl_coeff": 0}),
        ({"sgd_minibatch_size": 32, "mini_batch_size_per_learner": None}, {"minibatch_size": 32}),
        ({"lr": 0.1, "lr_schedule": [[0, 0.5]]}, {"lr": 0.5}),
        ({"lambda": 0.5, "use_gae": False}, {"lambda_": 1}),
        ({"anneal_lr": True, "target_kl": 0.1}, {"anneal_lr": False, "target_kl": None}),
        (
            {"num_learners": 4, "train_batch_size_per_learner": 1000},
            {"train_batch_size": 4000, "minibatch_size": 512},
        ),
        (
            {"num_learners": 2, "train_batch_size": 600, "minibatch_size": 50},
            {"train_batch_size": 600, "minibatch_size": 100},
        ),
        (
            {"model": {"custom_model": "net", "custom_options": {"width": 8}}},
            {"custom_model_config": {"width": 8}},
        ),
        ({"model": {"fcnet_hiddens": [8], "post_fcnet_hiddens": [4]}}, {"fcnet_hiddens": [8, 4]}),
        (
            {"model": {"conv_filters": [[4, [3, 3], 2]], "post_fcnet_hiddens": [4]}},
            {"conv_filters": [(4, 3, 2)], "fcnet_hiddens": [4], "fcnet_activation": "relu"},
        ),
        (NEW_STACK | {"_model_config": {}}, {"fcnet_hiddens": [256, 256]}),
        (
            NEW_STACK
            | {"_model_config": "DefaultModelConfig(fcnet_hiddens=[3], fcnet_use_layernorm=True)"},
            {"fcnet_hiddens": [3], "layer_norm": True},
        ),
        ({"gamma": 0.9, "policies": {"one": [None, None, None, {"gamma": 0}]}}, {"gamma": 0}),
    ],
)
def test_a_value_keeps_its_meaning(tmp_path, config, expected):
    own = imported(tmp_path, old_file(config))[2].trials[0].experiment.settings_of(None)
    found = own.model.model_dump() | own.training.model_dump()
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(("config", "shares"), [({}, True), ({"num_learners": 1}, False)])
def test_rllibs_defaults_are_written_where_ours_differ(tmp_path, config, shares):
    experiment = imported(tmp_path, old_file(config, run="APPO", checkpoint_freq=5))[2].experiment
    assert (experiment.evaluation.explore, experiment.checkpoint.keep) == (True, "all")
    assert experiment.rllib.env_runners.rollout_fragment_length == 50
    assert experiment.model.vf_share_layers == shares


FROZEN = {"policies": ["a", "b"], "policies_to_train": ["a"]}


@pytest.mark.parametrize(
    ("metric", "config", "rule", "score"),
    [
        ("sampler_results/episode_reward_mean", {}, "return", None),
        ("episode_reward_mean", FROZEN, "score", "return_mean"),
        ("policy_reward_mean/a", FROZEN, "score", "policies/a/return_mean"),
        (
            "evaluation/env_runners/episode_return_mean",
            {"evaluation_interval": 1},
            "score",
            "evaluation/return_mean",
        ),
        ("evaluation/env_runners/episode_return_mean", {}, None, None),
        ("evaluation/num_env_steps_sampled_lifetime", {}, None, None),
        ("custom_metrics/training_iteration", {}, None, None),
    ],
)
def test_a_stop_is_matched_by_its_whole_path(tmp_path, metric, config, rule, score):
    ours, notes, _ = imported(tmp_path, old_file(config, stop={metric: 7}))
    assert (ours.get("stop"), ours.get("score")) == (rule and {rule: 7}, score)
    assert (f"Dropped stop.{metric}" in notes) == (rule is None)


def test_what_no_setting_can_keep_gets_a_note(tmp_path):
    config = {"normalize_actions": False, "grad_clip_by": "value", "use_critic": True}
    notes = imported(tmp_path, old_file(config))[1]
    assert re.findall(r"Differs: (\w+) was", notes) == ["normalize_actions", "grad_clip_by"]


def test_a_grid_of_schedules_keeps_the_rate_and_one_that_cannot_be_searched_is_named(tmp_path):
    schedule, grid = [[0, 0.1], [10, 0]], {"grid_search": [1, 2]}
    config = {"lr": 0.01, "lr_schedule": {"grid_search": [None, schedule]}}
    _, notes, study = imported(tmp_path, old_file(config | {"env_config": {"sizes": [3, grid]}}))
    assert [each.params["training.lr"] for each in study.trials] == [0.01, schedule]
    assert "To do: env.args.sizes.1 is Tune's grid_search" in notes


def test_arguments_reach_the_environment_as_they_were(tmp_path):
    args = {"path": "${HOME}/a", "limit": INF, "none": None, "empty": [], "off": False, "n": -1}
    experiment = imported(tmp_path, old_file({"env_config": args}))[2].experiment
    assert sources.arguments(experiment.env.args) == args


def test_one_of_several_experiments_is_chosen_by_name(tmp_path):
    stop = {"env_runners/episode_return_mean": -1, "num_env_steps_sampled_lifetime": 9}
    spec = {"run": "PPO", "env": "CartPole-v1", "num_samples": 3, "stop": stop}
    path = write(tmp_path, {"a": spec | {"run": "DQN"}, "b": spec})
    with pytest.raises(ConfigError, match="run is DQN"):
        import_experiment(path)
    text, notes = import_experiment(path, name="b")
    assert yaml.safe_load(text)["stop"] == {"return": -1, "env_steps": 9}
    assert yaml.safe_load(text)["seeds"] == [0, 1, 2]
    assert any(note.startswith("Dropped a.") for note in notes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("env: {source: airnet}", "is neither"),
        ('{"trial": {"id": "trial_000"}}', "from a run of harness"),
        ("x: {run: PPO, env: [a, b]}", "must name its environment"),
    ],
)
def test_other_files_are_refused(tmp_path, content, expected):
    with pytest.raises(ConfigError, match=expected):
        import_experiment(write(tmp_path, content))


def test_a_grid_of_environments_or_algorithms_becomes_a_search(tmp_path):
    envs = ["CartPole-v1", "Acrobot-v1"]
    spec = {"run": {"grid_search": ["PPO", "APPO", "DQN"]}, "env": {"grid_search": envs}}
    config = {
        "env_config": {"grid_search": [{"a": 1}]},
        "framework": {"grid_search": ["tf", "torch"]},
    }
    _, notes, study = imported(tmp_path, {"old": spec | {"config": config}})
    experiments = [trial.experiment for trial in study.trials]
    assert {(each.algorithm, each.env.source) for each in experiments} == {
        (algorithm, env) for algorithm in ("PPO", "APPO") for env in envs
    }
    assert (experiments[0].env.args, experiments[0].framework) == ({"a": 1}, "tensorflow")
    assert "Dropped run DQN" in notes and "framework was a grid" in notes


def test_a_null_environment_is_left_to_do(tmp_path):
    ours, notes, _ = imported(tmp_path, '{"env": null, "num_sgd_iter": 3}', "params.json")
    assert (ours["env"]["source"], ours["training"]) == ("FILE.py:CLASS", {"num_epochs": 3})
    assert "To do: The file names no environment" in notes


def test_yaml_is_read_as_rllib_read_it(tmp_path):
    config = "{lr: 0.1, lr: 5e-5, env_config: {id: 0x10, mode: 010, limit: 1:30, day: 2020-01-01}}"
    ours, notes, _ = imported(tmp_path, f"x: {{run: PPO, env: CartPole-v1, config: {config}}}")
    assert ours["env"]["args"] == {"id": 16, "mode": 8, "limit": 90, "day": "2020-01-01"}
    assert ours["training"] == {"lr": 5e-5} and "x.config.lr is already set" in notes


@pytest.mark.parametrize(("name", "custom"), [("lab.Net", "lab:Net"), ("net", "FILE.py:CLASS")])
def test_a_custom_model_keeps_its_arguments_and_gets_raw_inputs(tmp_path, name, custom):
    config = {
        "model": {"custom_model": name, "custom_model_config": {"width": 3}},
        "evaluation_config": {"env_config": {"size": 9}, "explore": True},
    }
    ours, _, _ = imported(tmp_path, {"x": {"run": "PPO", "env": "a-v0", "config": config}})
    assert ours["model"] == {
        "custom": custom,
        "custom_inputs": "raw",
        "custom_model_config": {"width": 3},
    }
    assert ours["evaluation"] == {"args": {"size": 9}, "explore": True}


@pytest.mark.parametrize(
    ("env", "config", "is_atari"),
    [
        ("ale_py:ALE/Pong-v5", {}, True),
        ({"grid_search": ["BreakoutNoFrameskip-v4", "Qbert-v4"]}, {}, True),
        ("Seaquest-v0", {}, True),
        ("Seaquest-v0", {"preprocessor_pref": "rllib"}, False),
        ("Pong-ram-v4", {}, False),
        ("Hopper-v4", {}, False),
    ],
)
def test_it_says_when_rllib_would_have_preprocessed_atari(tmp_path, env, config, is_atari):
    _, notes, _ = imported(tmp_path, {"x": {"run": "PPO", "env": env, "config": config}})
    assert ("Atari preprocessing" in notes) == is_atari


@pytest.mark.parametrize(
    ("module", "hint"),
    [
        ("env.no_such_thing", "envs"),
        ("envs.classes.repeat_after_me", "envs.classes.repeat_after_me_env"),
    ],
)
def test_a_hint_names_a_module_that_exists(tmp_path, module, hint):
    imported(
        tmp_path, {"x": {"run": "PPO", "env": f"ray.rllib.examples.{module}.RepeatAfterMeEnv"}}
    )
    with pytest.raises(ConfigError, match=rf"Did you mean ray.rllib.examples.{hint}\?"):
        check(tmp_path / "experiment.yaml", overrides=["resources.gpu=none"])
    assert find_spec(f"ray.rllib.examples.{hint}")


NAMES = st.sampled_from(
    [
        *("lr", "seed", "model", "multiagent", "policies", "policies_to_train", "env_config"),
        *("grid_search", "framework", "conv_filters", "use_lstm", "clip_rewards", "config", "a.b"),
        *("evaluation_interval", "num_samples", "checkpoint_config", "stop", "training_iteration"),
        *("custom_model", "evaluation_config", "explore", "observation_filter"),
        *("fcnet_hiddens", "post_fcnet_hiddens", "num_learners", "minibatch_size", "vf_clip_param"),
        *("algorithm_config_overrides_per_module", "episode_reward_mean", "callbacks"),
    ]
)
JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 3, 0.5, INF, "x", ""]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(
    outer=st.dictionaries(NAMES, JUNK, max_size=2), inner=st.dictionaries(NAMES, JUNK, max_size=4)
)
def test_any_file_gives_an_experiment_that_loads(tmp_path_factory, outer, inner):
    folder = tmp_path_factory.getbasetemp()
    old = {"x": outer | {"run": "PPO", "env": "CartPole-v1", "config": inner}}
    try:
        text, _ = import_experiment(write(folder, old))
    except ConfigError as error:
        assume("has no trainable policy" not in str(error))
        raise
    assert config.load(write(folder, text)).experiment.env.source == "CartPole-v1"
