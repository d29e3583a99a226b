"""The presets learn with nothing tuned, and what they turn on does what it says."""

from contextlib import closing

import numpy as np
import pytest

import harness
from harness import backends
from harness.checks.prepare import prepare
from harness.checks.warm_start import pointing_at_the_copy
from harness.config import load
from harness.events import RunListener
from harness.inference import run_policy
from harness.models import migrate
from harness.runs import checkpoint
from tests.backends.support import (
    add_advantages,
    evaluated,
    sample,
    scrambled,
    settings,
    train_until,
)
from tests.cases import learning
from tests.released.stored import STORED
from tests.support import case, write


def with_preset(source, args=None, preset="standard", **others):
    """Only the batch is smaller, as these episodes are a step or three long."""
    config = {"preset": preset, "env": {"source": case(source), "args": args}}
    return config | {"training": {"train_batch_size": 128}} | others


@pytest.mark.parametrize("algorithm", ["PPO", "APPO"])
@pytest.mark.parametrize(("pay", "bound"), [(0.01, 1e8), (10_000, 1)])
def test_standard_learns_whatever_the_size_of_rewards_and_bounds(build, algorithm, pay, bound):
    config = with_preset("learning.py:Bit", {"pay": pay, "bound": bound}, algorithm=algorithm)
    result = train_until(build(config, envs_per_runner=8), 3.8 * pay, 30)
    assert result["policies"]["shared"]["vf_loss"] < 2


@pytest.mark.parametrize(
    ("source", "model", "mark"),
    [
        ("tasks.py:Spot", {}, 3.7),
        ("teamwork.py:Tallest", {}, 3.2),
        ("tasks.py:Dials", {}, 6),
        ("tasks.py:Recall", {"rnn": "gru", "layer_norm": True}, 3.6),
        ("learning.py:Board", {"conv_filters": [[4, 3, 1]]}, 3.7),
    ],
)
def test_standard_learns_from_images_lists_memory_and_boards(build, source, model, mark):
    trainer = build(with_preset(source, model=model), envs_per_runner=4)
    train_until(trainer, mark)
    kernels = [
        each for each in trainer.learners["shared"].get_weights("shared").values() if each.ndim == 4
    ]
    assert len(kernels) == 2 * source.endswith(("Spot", "Board"))


@pytest.mark.parametrize("env", [{}, {"normalize": False}])
def test_standard_learns_from_pictures_that_are_mostly_alike(framework, tmp_path, env):
    config = with_preset("tasks.py:Smudge", framework=framework)
    config["env"] |= env
    config["resources"] = {"gpu": "none", "env_runners": 0}
    prepared = prepare(load(write(tmp_path, config)), tmp_path, RunListener())
    with closing(backends.build_trainer(prepared.first)) as trainer:
        train_until(trainer, 3.2, 20)


def test_mappo_learns_roles_from_the_agents_ids_and_its_export_has_them(build, save, tmp_path):
    trainer = build(with_preset("learning.py:Roles", preset="mappo", evaluation={"explore": False}))
    train_until(trainer, 3.8)
    harness.export(run := save(trainer), tmp_path / "export")
    observations, _ = learning.Roles().reset(seed=0)
    exported = tmp_path / "export"
    for policy in (*map(harness.load_policy, (run, exported)), run_policy.Policy(exported)):
        assert policy.act(observations) == {"a_0": 0, "a_1": 1, "b_0": 2, "b_1": 3}


def test_an_export_samples_as_its_policy_does(build, save, tmp_path):
    trainer = scrambled(build(settings("tasks.py:Varied", args={"actions": "mixed"})))
    harness.export(save(trainer), tmp_path / "export")
    observations = dict.fromkeys(range(2000), np.zeros(3))
    moments = []
    for reader in (harness.load_policy, run_policy.Policy):
        actions = reader(tmp_path / "export", explore=True, seed=0).act(observations).values()
        rows = np.array([[*np.eye(3)[choice], *reals] for choice, reals in actions])
        moments.append([rows.mean(axis=0), rows.std(axis=0)])
    np.testing.assert_allclose(*moments, atol=0.06)


def test_exports_agree_with_a_gru_layer_norm_normalised_lists_and_wide_bounds(
    build, save, tmp_path
):
    env = {"source": case("teamwork.py:Tallest")}
    wide = {"source": case("learning.py:Bit"), "args": {"bound": 1e6}}
    for number, env_settings in enumerate([env, wide]):
        model = {"rnn": "gru" if number else None, "layer_norm": True, "fcnet_hiddens": [8]}
        trainer = build(with_preset("", env=env_settings, model=model))
        trainer.step()
        run = save(scrambled(trainer)).rename(tmp_path / f"run-{number}")
        assert harness.export(run, tmp_path / f"export-{number}")["differences"]["shared"] < 1e-3


def test_normalised_lists_are_the_same_in_training_and_in_a_loaded_policy(build, save):
    trainer = build(with_preset("teamwork.py:Tallest"))
    result = train_until(trainer, 3.2)
    scores = harness.evaluate(save(trainer), episodes=100)
    assert scores["explore"] and scores["return_mean"] > result["return_mean"] - 0.3


@pytest.mark.parametrize("setting", ["normalize_values", "normalize_rewards"])
def test_updates_do_not_depend_on_the_size_of_the_rewards(build, setting):
    weights = []
    for pay in (1.0, 4096.0):
        config = settings("learning.py:Bit", args={"pay": pay, "length": 3}, **{setting: True})
        trainer = build(config)
        for _ in range(3):
            trainer.step()
        weights.append(trainer.learners["shared"].get_weights("shared"))
    for name, array in weights[0].items():
        np.testing.assert_allclose(array, weights[1][name], atol=1e-3)


def test_a_normalised_critic_gives_values_in_the_rewards_units_after_a_checkpoint(build):
    config = settings(
        "teamwork.py:Paid", args={"wage": 500}, normalize_values=True, gamma=0.5, num_epochs=8
    )
    trainer, restored = build(config, envs_per_runner=10), build(config)
    for _ in range(30):
        trainer.step()
    restored.load_snapshot(trainer.snapshot())
    stats = restored.snapshot().policies["shared"]["value_normalizer"]
    outputs = evaluated(restored, "shared", sample(restored)["shared"])["vf_preds"]
    assert outputs * np.sqrt(stats["squares"] / stats["count"]) + stats["mean"] == pytest.approx(
        1000, rel=0.02
    )


def test_without_a_cap_the_critic_learns_from_large_errors(build, framework):
    capped, free = (
        build(settings("teamwork.py:Paid", args={"wage": 500}, vf_clip_param=cap))
        for cap in (10, None)
    )
    assert capped.step().row()["policies"]["shared"]["vf_clip_fraction"] == pytest.approx(1)
    assert "vf_clip_fraction" not in free.step().row()["policies"]["shared"]
    values = [
        add_advantages(t, "shared", sample(t)["shared"]).columns["vf_preds"] for t in (capped, free)
    ]
    assert abs(values[0]).max() < 0.05 < values[1].min()


@pytest.mark.parametrize(("target", "epochs"), [(1e-9, 1), (1e9, 6)])
def test_target_kl_ends_an_iteration_between_epochs(build, framework, target, epochs):
    config = settings("learning.py:Bit", num_epochs=6, num_minibatches=5, target_kl=target)
    del config["training"]["minibatch_size"]
    stats = build(config).step().row()["policies"]["shared"]
    assert stats["gradient_steps"] == 5 * epochs
    assert 0.1 < stats["entropy"] <= np.log(2)  # A mean over the steps that were taken.


@pytest.mark.parametrize("stop", [{"iterations": 4}, {"env_steps": 480, "iterations": 99}])
def test_the_learning_rate_anneals_to_the_nearest_stop_across_a_checkpoint(build, stop):
    config = settings("learning.py:Bit", anneal_lr=True) | {"stop": stop}
    trainer, restored = build(config), build(config)
    results = [trainer.step().row(), trainer.step().row()]
    restored.load_snapshot(trainer.snapshot())
    rates = [
        each["policies"]["shared"]["lr"]
        for each in (*results, restored.step().row(), restored.step().row())
    ]
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_annealing_to_a_time_goes_on_from_the_checkpoints_seconds(build):
    trainer = build(settings("learning.py:Bit", anneal_lr=True) | {"stop": {"time": 1000}})
    (snapshot := trainer.snapshot()).metadata["seconds"] = 750
    trainer.load_snapshot(snapshot)
    assert trainer.step().row()["policies"]["shared"]["lr"] == pytest.approx(0.0025)


def test_a_preset_gives_way_to_the_model_and_inputs_of_a_released_run(framework, tmp_path):
    run = STORED / f"format-1/layers-{framework}/ppo"
    policies = {name: {"agents": name} for name in ("all", "shared", "dense", "custom")}
    config = {
        "preset": "standard",
        "framework": framework,
        "init_from": str(run),
        "policies": policies,
        "resources": {"env_runners": 0},
    }
    config["env"] = {"source": f"{run}/source/layers.py:Layers"}
    prepared = prepare(load(write(tmp_path, config)), tmp_path, RunListener())
    spec = prepared.first
    assert spec.experiment.env.scale_bounds == "always"
    assert not spec.experiment.settings_of("dense").training.normalize_values
    assert any("not as preset standard does" in note for note in prepared.notes)
    trainer = backends.build_trainer(spec)
    trainer.load_snapshot(prepared.initial)
    stored = migrate.converted(spec.network_of("dense"), prepared.initial.policies["dense"])
    np.testing.assert_equal(trainer.learners["dense"].get_weights("dense"), stored["weights"])


def test_a_file_with_no_preset_starts_from_a_presets_run_and_then_from_its_copy(
    build, save, tmp_path
):
    trainer = build(config := with_preset("learning.py:Roles", preset="mappo"))
    trainer.step()
    config = {"env": config["env"], "framework": trainer.spec.experiment.framework}
    config["init_from"] = str(save(trainer))
    first = prepare(load(write(tmp_path, config)), tmp_path, RunListener())
    experiment = first.study.experiment
    assert experiment.env.agent_id and experiment.training.normalize_values
    ours, theirs = (e.policies["shared"] for e in (first.initial, trainer.snapshot()))
    np.testing.assert_equal(ours["value_normalizer"], theirs["value_normalizer"])
    assert ours["value_normalizer"]["count"] >= 4 * 128

    (tmp_path / "initial").mkdir()
    checkpoint.write(first.initial, tmp_path / "initial")
    resumed = load(write(tmp_path, pointing_at_the_copy(first.study.resolved())))
    assert prepare(resumed, tmp_path, RunListener()).study.experiment.env == experiment.env

    with pytest.raises(harness.ConfigError, match=r"training.normalize_values must be true"):
        harness.check(write(tmp_path, config), overrides=["training.normalize_values=false"])
