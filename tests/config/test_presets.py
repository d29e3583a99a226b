"""A file is merged over its preset, which gives way to whatever the user writes."""

import pytest
import yaml

import harness
from harness import ConfigError, config
from harness.checks.description import describe
from harness.checks.prepare import prepare
from harness.config import presets
from harness.events import RunListener
from harness.probing.timing import Timing
from harness.runs.directory import RunDirectory
from harness.runs.reader import StoredRun
from tests.released.replay import settings_of
from tests.support import ROOT, case, write

CARTPOLE = {"env": {"source": "CartPole-v1"}}
STANDARD = presets.values_of("standard")


def load(folder, *overrides, **settings):
    return config.load(write(folder, CARTPOLE | settings), overrides)


def test_a_file_overrides_its_preset_key_by_key(tmp_path):
    experiment = load(tmp_path, "training.gamma=0.5", training={"lr": 0.1}).experiment
    training = experiment.settings_of(None).training
    assert (training.lr, training.gamma, training.vf_clip_param) == (0.1, 0.5, None)
    assert training.normalize_values and experiment.env.normalize


def test_the_preset_can_be_set_and_unset_on_the_command_line(tmp_path):
    mappo = load(tmp_path, "preset=MAPPO").experiment
    assert (mappo.model.critic, mappo.training.lr) == ("central", STANDARD["training.lr"])
    assert load(tmp_path, "preset=standard", preset="mappo").experiment.model.critic == "own"


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_the_rllib_preset_has_rllibs_defaults(tmp_path, algorithm):
    from ray.rllib.algorithms import appo, ppo

    theirs = {"PPO": ppo.PPOConfig, "APPO": appo.APPOConfig}[algorithm]()
    ours = load(tmp_path, preset="rllib", algorithm=algorithm).resolved()
    for settings, defaults in ((ours["training"], vars(theirs)), (ours["model"], theirs.model)):
        shared = settings.keys() & defaults.keys() - {"vf_share_layers", "shuffle_batch_per_epoch"}
        assert len(shared) > 3
        assert {key: settings[key] for key in shared} == {key: defaults[key] for key in shared}


@pytest.mark.parametrize(
    "settings",
    [
        {"training": {"minibatch_size": 50}},
        {"policies": {"p": {"agents": "*", "training": {"minibatch_size": 50}}}},
        {"search": {"space": {"training.minibatch_size": {"grid": [50]}}}},
    ],
)
def test_a_minibatch_size_replaces_the_presets_number_of_minibatches(tmp_path, settings):
    (trial,) = load(tmp_path, **settings).trials
    assert trial.experiment.settings_of("p").training.minibatch_count(1000) == 20


def test_any_stop_rule_replaces_the_presets(tmp_path):
    assert load(tmp_path).experiment.stop.iterations == STANDARD["stop.iterations"]
    assert load(tmp_path, stop={"time": "1h"}).experiment.stop.iterations is None


def test_a_custom_model_gets_rllibs_model_settings_whatever_the_preset(tmp_path):
    custom = {"custom": "model.py:Net"}
    policies = {"own": {"agents": "a", "model": custom}, "built_in": {"agents": "b"}}
    mixed, alone = (
        load(tmp_path, **each).experiment for each in ({"policies": policies}, {"model": custom})
    )
    plain = load(tmp_path, "preset=rllib", model=custom).experiment.model.model_dump()
    assert mixed.settings_of("own").model.model_dump() == alone.model.model_dump() == plain
    assert mixed.settings_of("built_in").model.init == "orthogonal"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "APPO"},
        {"stop": {"return": 100}},
        {"training": {"lr": [[0, 1e-3], [1000, 0]]}},
        {"preset": "mappo", "model": {"rnn": "gru"}},
        {"search": {"space": {"algorithm": {"grid": ["PPO", "APPO"]}}}},
    ],
)
def test_what_a_preset_sets_in_vain_is_no_error_and_the_resolved_file_is_valid(tmp_path, settings):
    study = load(tmp_path, **settings)
    again = config.load(
        write(tmp_path, yaml.safe_dump(study.resolved() | {"format": 5}), "again.yaml")
    )
    assert settings_of(again, tmp_path) == settings_of(study, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "standart"}, "preset"),
        ({"env": {"source": "airnet", "global_state": "mean"}}, "needs model.critic: central"),
        ({"env": {"source": "airnet", "scale_bounds": "always"}}, "scale_bounds is not a setting"),
        ({"algorithm": "APPO", "training": {"target_kl": 0.1}}, "only PPO reads it"),
        ({"training": {"minibatch_size": 5, "num_minibatches": 2}}, "takes its place"),
        ({"training": {"anneal_lr": True}, "stop": {"return": 1}}, "needs stop.iterations"),
        ({"model": {"rnn": "gru", "use_lstm": True}}, "Remove use_lstm"),
        ({"model": {"layer_norm": True, "custom": "m.py:N"}}, "only the built-in network"),
        ({"search": {"space": {"preset": {"grid": ["rllib", "mappo"]}}}}, "cannot vary"),
        ({"preset": "mappo", "model": {"vf_share_layers": True}}, "preset mappo: model.critic"),
    ],
)
def test_what_the_user_sets_in_vain_is_an_error(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, **settings)


def test_a_stored_run_keeps_its_values_when_its_preset_changes(build, save, monkeypatch):
    trainer = build(CARTPOLE | {"training": {"train_batch_size": 16}})
    trainer.step()
    run = StoredRun.open(save(trainer))
    changed = dict.fromkeys(STANDARD, 1) | {"training.lr": 1.0, "env.team_reward": "sum"}
    monkeypatch.setattr(presets, "values_of", lambda name: changed)
    stored, original = run.study().experiment, trainer.spec.experiment
    assert stored.settings_of(None).training == original.settings_of(None).training
    assert (stored.env, stored.evaluation.explore) == (original.env, "auto")
    with pytest.raises(ConfigError, match="preset=mappo would be ignored"):
        config.load(run.path / "experiment.yaml", ["preset=mappo"])


@pytest.mark.parametrize(
    ("agents", "seconds", "settings", "steps", "epochs"),
    [
        (1, 1e-5, {}, 2048, 4),
        (1, 1.3e-3, {}, 2048, 4),
        (1, 1e-5, {"model": {"fcnet_hiddens": [1024, 1024]}}, 2048, 4),
        (1, 4e-3, {}, 1024, 8),
        (1, 15e-3, {}, 256, 8),
        (1, 1.0, {}, 256, 8),
        (1, 15e-3, {"training": {"train_batch_size": 900, "num_epochs": 3}}, 900, 3),
        (16, 1e-5, {}, 512, 4),
        (500, 1e-5, {}, 100, 2),
        (500, 1e-5, {"resources": {"envs_per_runner": 48}}, 144, 2),
        (500, 1e-5, {"training": {"train_batch_size": 300}}, 300, 2),
    ],
)
def test_the_presets_batch_and_epochs_follow_what_a_sample_costs(
    tmp_path, monkeypatch, agents, seconds, settings, steps, epochs
):
    monkeypatch.setattr(Timing, "step_seconds", seconds)
    env = {"source": case("learning.py:Bit"), "args": {"agents": agents}}
    prepared = prepare(load(tmp_path, env=env, **settings), tmp_path, RunListener())
    training = prepared.study.resolved()["training"]
    assert (training["train_batch_size"], training["num_epochs"]) == (steps, epochs)
    assert (training["gamma"], training["lr"]) == ("auto", STANDARD["training.lr"])
    assert describe(prepared)["cost"]["policies"]["shared"]["rows"] == agents * steps


@pytest.mark.parametrize(
    ("aircraft", "written", "expected"),
    [(4, {}, 0.0033), (8, {}, 0.0017), (64, {}, 0.00083), (8, {"entropy_coeff": 0.01}, 0.01)],
)
def test_the_presets_entropy_bonus_is_for_one_part_of_an_action_among_few_agents(
    tmp_path, aircraft, written, expected
):
    env = {"source": "airnet", "args": {"aircraft": aircraft, "stations": 1}}
    study = load(tmp_path, env=env, training=written)
    training = prepare(study, tmp_path, RunListener()).study.resolved()["training"]
    assert training["entropy_coeff"] == expected


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
def test_a_file_with_no_preset_gets_standard_and_no_warning(tmp_path, algorithm):
    plain = load(tmp_path, algorithm=algorithm).resolved()
    assert plain == load(tmp_path, algorithm=algorithm, preset="standard").resolved()
    assert plain["training"]["lr"] == STANDARD["training.lr"] and plain["env"]["normalize"]
    found = harness.check(write(tmp_path, CARTPOLE | {"algorithm": algorithm}))
    assert not [text for text in found["warnings"] + found["notes"] if "preset" in text]


def test_only_the_reference_configs_have_rllibs_defaults():
    for file in (ROOT / "configs").rglob("*.yaml"):
        is_untuned = config.load(file).experiment.preset == "rllib"
        assert is_untuned == (file.parent.name == "reference"), file


def test_a_preset_leaves_a_custom_models_masks_and_lists_unnormalised(tmp_path):
    policies = {"own": {"agents": "*", "model": {"custom": "model.py:Net"}}}
    assert not load(tmp_path, policies=policies).experiment.env.normalize
    assert load(tmp_path, "env.normalize=true", policies=policies).experiment.env.normalize


def test_a_null_that_overrides_a_preset_is_stored(tmp_path):
    study = load(tmp_path, "preset=mappo", "env.team_reward=null")
    assert config.load(write(tmp_path, study.resolved())).experiment.env.team_reward is None


@pytest.mark.parametrize("preset", ["standard", "mappo", "selfplay", "rllib"])
@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model", {"rnn": "gru"}),
        ("training", {"minibatch_size": 32}),
        ("env", {"source": "airnet"}),
        ("stop", {"env_steps": 10}),
        ("stop.env_steps", 10),
    ],
)
def test_a_searched_value_means_what_a_set_one_does_and_is_stored_so(tmp_path, preset, path, value):
    def meaning(study):
        return [each | {"search": None} for each in settings_of(study, tmp_path)]

    expected = meaning(load(tmp_path, f"{path}={value}", preset=preset))
    study = load(tmp_path, preset=preset, search={"space": {path: {"grid": [value]}}})
    assert meaning(study) == expected
    RunDirectory(tmp_path).write_experiment(study.resolved(), {})
    assert meaning(config.load(tmp_path / "experiment.yaml")) == expected


@pytest.mark.parametrize(("preset", "expected"), [("standard", 100), ("rllib", 10)])
def test_a_stop_that_is_emptied_is_the_presets(tmp_path, preset, expected):
    study = load(tmp_path, "stop.iterations=null", preset=preset, stop={"iterations": 3})
    assert study.experiment.stop.iterations == expected
