"""Runs and exports that a release wrote, with every kind of layer, act as they did then."""

import copy
import json
import runpy
import shutil

import numpy as np
import pytest
import yaml

import harness
from harness import backends, config, usercode
from harness.checks import resume as resuming
from harness.envs.vector.env import normalizers_for
from harness.envs.vector.normalizer import RunningMeanStd
from harness.inference import run_policy
from harness.models import migrate
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.probing.probe import probe_env
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from harness.runs.migrate import FORMAT
from harness.runs.reader import StoredRun
from tests.backends.support import values_of
from tests.released.replay import actions_of, behaviour_of, critic_inputs, play, settings_of
from tests.released.scales import actions_in_scales
from tests.released.stored import STORED
from tests.support import FRAMEWORKS, write
from tests.training.test_resume import rows

AS_IT_IS = ["evaluation.final_episodes=0"]
"""Other tests share the stored run, so it must not get a final evaluation."""


def assert_holds_all_of(trainer, snapshot):
    """A normaliser's statistics gain their floor, and a list's become those of its items."""
    expected, layout = copy.deepcopy(snapshot.policies), trainer.spec.layout
    normalizers = normalizers_for(trainer.spec.experiment, layout, learning=False)
    for name, parts in expected.items():
        if learner := trainer.learners.get(name):
            parts.update(migrate.converted(learner.network.spec, parts))
        for part in (part for part in parts if part.endswith("normalizer")):
            lists = normalizers[name].lists if part == "normalizer" else ()
            parts[part] = RunningMeanStd.from_arrays(parts[part]).shared_across(lists).to_arrays()
            assert parts[part]["epsilon"] == 1e-8
    np.testing.assert_equal(trainer.snapshot().policies, expected)


def settings_for_one_step(run, framework):
    """TensorFlow would take far longer to trace these networks than to run them."""
    eager = ["rllib.framework.eager_tracing=false"] if framework == "tensorflow" else []
    return resuming.study_of(StoredRun.open(run), [*eager, "training.num_epochs=1"])[0].experiment


@pytest.fixture(autouse=True)
def each_run_has_its_own_code():
    yield
    usercode.forget_all_but(())


@pytest.fixture
def stored(framework):
    return STORED / f"format-1/layers-{framework}"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def close_to(numbers_by_name):
    return {name: pytest.approx(numbers, abs=2e-3) for name, numbers in numbers_by_name.items()}


@pytest.mark.parametrize("run", ["ppo", "appo"])
@pytest.mark.usefixtures("draws_as_then")
def test_a_run_gives_the_same_actions_and_scores(stored, expected, run):
    path, then = stored / run, expected[run]
    assert actions_of(harness.load_policy(path)) == close_to(then["actions"])
    sampling = harness.load_policy(path, explore=True, seed=0)
    assert actions_of(sampling) == close_to(then["sampled_actions"])
    scores = harness.evaluate(path, episodes=2, overrides=AS_IT_IS)
    assert scores["return_mean"] == pytest.approx(then["evaluation"]["return_mean"], abs=1e-3)
    assert scores["random"]["returns"] == pytest.approx(then["evaluation"]["random"]["returns"])


@pytest.mark.parametrize("run", ["ppo", "appo"])
def test_a_checkpoint_loads_whole_with_its_critic_and_trains_on(stored, framework, expected, run):
    experiment = settings_for_one_step(stored / run, framework)
    trainer = backends.build_trainer(TrialSpec(experiment, probe_env(experiment), TrialPlan(), 0))
    snapshot = checkpoint.read(stored / run / "tune/trial_000/checkpoint_000003")
    trainer.load_snapshot(snapshot)
    assert_holds_all_of(trainer, snapshot)

    values = {}
    for name, spaces in trainer.spec.layout.policies.items():
        rows, view = critic_inputs(spaces.size)
        actor = trainer.runners.local_worker.models[name].make_actor(np.random.default_rng())
        states = [np.stack([part] * 3) for part in actor.initial_state]
        columns = {"obs": rows, "critic_view": view, "actions": np.zeros((3, 3), np.float32)}
        values[name] = values_of(trainer, name, columns, states).tolist()
    assert values == close_to(expected[run]["values"])

    assert (trainer.step().row()["env_steps"], trainer.iteration) == (4 * 24, 4)


def test_an_export_gives_the_same_actions_to_every_reader(stored, expected):
    export = stored / "export"
    own_reader = runpy.run_path(str(export / "run_policy.py"))["Policy"]
    for policy in (harness.load_policy(export), run_policy.Policy(export), own_reader(export)):
        assert actions_of(policy) == close_to(expected["appo"]["actions"])


def test_a_new_export_of_a_run_gives_its_actions(stored, expected, tmp_path):
    harness.export(stored / "appo", tmp_path / "export")
    policy = run_policy.Policy(tmp_path / "export")
    assert actions_of(policy) == close_to(expected["appo"]["actions"])


@pytest.mark.parametrize(("number", "stage"), [(2, None), (3, 2)])
def test_a_later_format_gives_the_same_actions_loads_whole_and_trains_on(framework, number, stage):
    home = STORED / f"format-{number}" / framework
    expected = close_to(json.loads((home / "actions.json").read_text()))
    for path in (home / "run", home / "export"):
        assert actions_of(harness.load_policy(path)) == expected
    assert actions_of(run_policy.Policy(home / "export")) == expected

    experiment = settings_for_one_step(home / "run", framework)
    trainer = backends.build_trainer(TrialSpec(experiment, probe_env(experiment), TrialPlan(), 0))
    trainer.load_snapshot(
        snapshot := checkpoint.read(home / "run/tune/trial_000/checkpoint_000003")
    )
    assert_holds_all_of(trainer, snapshot)
    result = trainer.step().row()
    assert (result["env_steps"], result.get("curriculum_stage")) == (4 * 24, stage)


@pytest.mark.parametrize("name", ["curriculum", "self-play", "sweep"])
@pytest.mark.usefixtures("draws_as_then")
def test_format_3_gives_the_same_actions_and_scores_and_its_export_too(framework, name):
    home = STORED / f"format-3/{name}-{framework}"
    then = json.loads((home / "expected.json").read_text())
    now = behaviour_of(home / "run", overrides=AS_IT_IS, explore=name == "curriculum")
    assert now.pop("chosen") == then["chosen"]
    assert now == {key: close_to(then[key]) for key in now}
    for reader in (harness.load_policy, run_policy.Policy):
        assert play(reader(home / "export"), home / "run") == close_to(then["actions"])


@pytest.mark.parametrize("name", ["curriculum", "self-play", "sweep"])
def test_evaluate_gives_format_3_its_final_evaluation_and_deploys_what_it_scored(tmp_path, name):
    home = STORED / f"format-3/{name}-torch"
    run = shutil.copytree(home / "run", tmp_path / "run")
    then = json.loads((home / "expected.json").read_text())
    scores = harness.evaluate(run, episodes=2, overrides=["evaluation.final_episodes=2"])
    summary, samples = json.loads((run / "summary.json").read_text()), name == "curriculum"
    assert summary["format"] == 3 and all(t["final"]["episodes"] == 2 for t in summary["trials"])
    assert scores["explore"] == samples == any("now samples" in w for w in scores["warnings"])
    policy = harness.load_policy(run, seed=0, trial=then["chosen"][0], iteration=then["chosen"][1])
    assert play(policy, run) == close_to(then["sampled_actions" if samples else "actions"])


@pytest.mark.ray
@pytest.mark.parametrize("name", ["curriculum", "self-play", "sweep"])
def test_format_3_resumes_with_its_settings_stage_and_pool(cli, framework, tmp_path, name):
    run = shutil.copytree(STORED / f"format-3/{name}-{framework}/run", tmp_path / "run")
    before = settings_of(StoredRun.open(run).study(), run)
    result = cli("resume", run, "--set", "stop.iterations=4")
    assert result.returncode == 0, result.stderr
    assert (run / "experiment.yaml").read_text().startswith("format: 7\n")
    longer = [each | {"stop": each["stop"] | {"iterations": 4}} for each in before]
    assert settings_of(StoredRun.open(run).study(), run) == longer

    old = checkpoint.read(
        STORED / f"format-3/{name}-{framework}/run/tune/trial_000/checkpoint_000003"
    )
    new = checkpoint.read(run / "tune/trial_000/checkpoint_000004")
    assert [row["env_steps"] for row in rows(run)] == [24, 48, 72, 96]
    assert rows(run)[-1].get("curriculum_stage") == {"curriculum": 2}.get(name)
    if name == "self-play":
        (kept,) = set(old.metadata["league"]["pool"]) & set(new.metadata["league"]["pool"])
        part = f"{checkpoint.POOL_PART}{kept}_weights"
        numbers = (
            np.concatenate([*map(np.ravel, c.policies["shared"][part].values())])
            for c in (old, new)
        )
        np.testing.assert_equal(*map(sorted, numbers))


def test_a_stored_search_of_use_lstm_is_read_as_one_of_rnn():
    run = StoredRun.open(STORED / "format-3/sweep-torch/run")
    folder, expected = run.directory.trial("trial_000"), {"algorithm": "PPO", "model.rnn": "lstm"}
    assert run.summary.trials[0].params == run.study().trials[0].params == expected
    assert checkpoint.read(folder.path / "checkpoint_000003").metadata["params"] == expected
    assert folder.results()[0].config["trial"] == {"id": "trial_000", "seed": 0} | expected


def edited(folder, *overrides, **blocks):
    """The trials of a file of format 3, with these keys added to its blocks."""
    stored = yaml.safe_load((STORED / "format-3/sweep-torch/run/experiment.yaml").read_text())
    stored |= {k: stored[k] | v if isinstance(v, dict) else v for k, v in blocks.items()}
    (folder / "plan.json").touch()
    return [each.experiment for each in config.load(write(folder, stored), overrides).trials]


@pytest.mark.parametrize("preset", ["rllib", "standard"])
def test_a_stored_search_of_a_whole_block_keeps_rllibs_values(tmp_path, preset):
    space = {"model": {"grid": [{"rnn": "gru"}]}, "training": {"grid": [{"num_epochs": 1}]}}
    (trial,) = edited(tmp_path, preset=preset, search={"space": space})
    model, training = trial.model, trial.settings_of(None).training
    assert (model.free_log_std, model.init, model.lstm_cell_size) == (False, "normc", 256)
    assert (training.gamma, training.lr, training.anneal_lr) == (0.99, 5e-5, False)


@pytest.mark.parametrize("search", [{}, {"space": {"training": {"grid": [{"clip_param": 0.3}]}}}])
@pytest.mark.parametrize("number", [5, 6])
def test_a_stored_preset_gains_nothing_that_the_preset_has_gained(tmp_path, number, search):
    stored = yaml.safe_load((STORED / "format-5/self-play-torch/run/experiment.yaml").read_text())
    (trial,) = config.load(write(tmp_path, stored | {"format": number, "search": search})).trials
    training = trial.experiment.settings_of(None).training
    assert (training.gamma, training.entropy_coeff, training.num_epochs) == (0.99, 0.15, 3)
    assert (training.recompute_advantages, training.anchor_coeff) == (False, 0)
    assert (training.lr, training.train_batch_size) == ((1e-3, 4096) if search else (0.03, 24))
    assert trial.experiment.self_play.latest == 0.5


@pytest.mark.parametrize("as_stored", [dict, str], ids=["summary.json", "result.json"])
def test_a_block_that_optuna_chose_is_found_among_its_migrated_choices(tmp_path, as_stored):
    stored = yaml.safe_load((STORED / "format-5/self-play-torch/run/experiment.yaml").read_text())
    choices = [{"clip_param": 0.3, "lr": 0.5}, {"clip_param": 0.3}]
    search = {"searcher": "optuna", "samples": 2, "space": {"training": {"choice": choices}}}
    study = config.load(write(tmp_path, stored | {"format": 6, "search": search}))
    found = study.with_local_paths({"training": as_stored(choices[1])})
    assert found["training"] == study.experiment.search.space["training"].options[1]


def test_a_file_that_extends_a_runs_may_leave_its_defaults_unread(tmp_path):
    first = config.load(write(tmp_path, {"env": {"source": "CartPole-v1"}}))
    write(tmp_path, {"format": FORMAT} | first.resolved(), "stored.yaml")
    mine = {"extends": "stored.yaml", "training": {"gamma": 0.9}}
    assert config.load(write(tmp_path, mine)).experiment.training.gamma == 0.9
    edited_copy = {"format": FORMAT} | first.resolved()
    edited_copy["training"]["tau"] = 0.5
    with pytest.raises(harness.ConfigError, match="tau would be ignored"):
        config.load(write(tmp_path, edited_copy))
    mine["training"]["anchor_iterations"] = 3
    with pytest.raises(harness.ConfigError, match="anchor_iterations would be ignored"):
        config.load(write(tmp_path, mine))


def test_a_stored_lstm_wins_over_a_search_of_use_lstm(tmp_path):
    space = {"model.use_lstm": {"grid": [False, True]}}
    trials = edited(tmp_path, model={"rnn": "lstm"}, search={"space": space})
    assert [trial.model.rnn for trial in trials] == ["lstm", "lstm"]


def test_a_stored_file_that_did_not_standardise_passes_on_no_scaling(tmp_path):
    env = {"normalize": False, "scale_bounds": "always"}
    assert not edited(tmp_path, "env.normalize=true", env=env)[0].env.scales_wide_bounds


SETTINGS = json.loads(
    (STORED / "settings.json")
    .read_text()
    .replace('"model.use_lstm": {"grid": [true]', '"model.rnn": {"grid": ["lstm"]')
    .replace('"explore": true', '"explore": "auto"')
)
"""What each stored run's settings meant to the release of format 3, in today's spelling."""


@pytest.mark.parametrize("name", SETTINGS)
def test_a_runs_settings_mean_the_same_however_they_are_read(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    study = StoredRun.open(run).study()
    assert settings_of(study, run) == SETTINGS[name]
    assert study.experiment.env.is_lenient
    assert settings_of(config.load(run / "experiment.yaml"), run) == SETTINGS[name]
    child = write(tmp_path, {"extends": "run/experiment.yaml", "name": study.experiment.name})
    assert settings_of(config.load(child), run) == SETTINGS[name]

    for file in ("summary.json", "plan.json"):  # As if the file had been copied by itself.
        (run / file).unlink(missing_ok=True)
    assert settings_of(config.load(run / "experiment.yaml"), run) == SETTINGS[name]
    (run / "plan.json").touch()
    RunDirectory(run).write_experiment(study.resolved(), {})
    assert settings_of(config.load(run / "experiment.yaml"), run) == SETTINGS[name]


@pytest.mark.usefixtures("draws_as_then")
def test_format_4_keeps_its_order_of_masks_and_its_scales(tmp_path):
    home = STORED / "format-4"
    then = json.loads((home / "expected.json").read_text())
    for reader in (harness.load_policy, run_policy.Policy):
        assert actions_in_scales(reader(home / "export", explore=False)) == then["greedy"]
    if "torch" in FRAMEWORKS:
        run = shutil.copytree(home / "run", tmp_path / "run")
        assert actions_in_scales(harness.load_policy(run, seed=0)) == then["actions"]
        assert harness.evaluate(run, episodes=2)["return_mean"] == then["return_mean"]
        harness.export(run, tmp_path / "export")
        exported = run_policy.Policy(tmp_path / "export", explore=False)
        assert actions_in_scales(exported) == then["greedy"]
