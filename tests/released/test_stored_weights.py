"""Either framework's stored weights give the same outputs today, and train on in the other."""

import json
import shutil

import numpy as np
import pytest

import harness
from harness import usercode
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.reader import StoredRun
from tests.backends.support import values_of
from tests.released import networks
from tests.released.replay import behaviour_of, play
from tests.released.stored import STORED
from tests.released.test_stored_runs import AS_IT_IS, close_to

OTHER = {"torch": "tensorflow", "tensorflow": "torch"}


@pytest.fixture(autouse=True)
def each_run_has_its_own_code():
    yield
    usercode.forget_all_but(())


@pytest.mark.parametrize("name", networks.MODELS)
def test_a_network_gives_what_the_other_frameworks_native_one_gave(build, framework, name):
    stored = np.load(STORED / f"format-5/networks-{OTHER[framework]}.npz")
    weights, then = (networks.arrays_of(stored, name, part) for part in ("weights", "io"))
    trainer = build(networks.settings_of(name), eager=True)
    trainer.load_snapshot(Snapshot(OTHER[framework], 0, {}, {"shared": {"weights": weights}}))
    model, rows = trainer.runners.local_worker.models["shared"], then["rows"]
    model.set_weights(trainer.policy_weights().weights["shared"])
    actor = model.make_actor(np.random.default_rng())
    state = [np.stack([part] * len(rows)) for part in actor.initial_state]
    second = actor.act(rows[::-1].copy(), actor.act(rows, state, False, {}).state, False, {})
    np.testing.assert_allclose(second.logits, then["logits"], atol=1e-5)
    values = values_of(trainer, "shared", {"obs": rows}, state)
    np.testing.assert_allclose(values, then["values"], atol=1e-5)


@pytest.mark.parametrize("kind", OTHER)
def test_another_networks_stored_weights_are_refused_by_their_count(build, kind):
    stored = np.load(STORED / f"format-5/networks-{kind}.npz")
    parts = {"weights": networks.arrays_of(stored, "only heads", "weights")}
    trainer = build(networks.settings_of("only a gru"), paths="planned")
    with pytest.raises(harness.ConfigError, match=r"shared do not fit.*it has 29 arrays, not"):
        trainer.load_snapshot(Snapshot(kind, 0, {}, {"shared": parts}))


@pytest.mark.parametrize("stored", ["format-3/curriculum", "format-5/self-play"])
@pytest.mark.usefixtures("draws_as_then")
def test_a_run_is_scored_and_exported_without_its_framework(framework, tmp_path, stored):
    home = STORED / f"{stored}-{OTHER[framework]}"
    then, explore = json.loads((home / "expected.json").read_text()), "curriculum" in stored
    for overrides in (AS_IT_IS, [*AS_IT_IS, f"framework={framework}"]):
        now = behaviour_of(home / "run", overrides=overrides, explore=explore or None)
        assert now.pop("chosen") == then["chosen"]
        if not explore:
            del now["actions"]  # This policy samples them, from no seed.
        assert now == {key: close_to(then[key]) for key in now}
    harness.export(home / "run", tmp_path / "export")
    assert play(harness.load_policy(tmp_path / "export", explore=False), home / "run") == close_to(
        play(harness.load_policy(home / "run", explore=False), home / "run")
    )


@pytest.mark.ray
def test_a_run_resumes_in_the_other_framework_with_its_optimiser_and_pool(cli, framework, tmp_path):
    run = shutil.copytree(STORED / f"format-5/self-play-{OTHER[framework]}/run", tmp_path / "run")
    old = checkpoint.read(run / "tune/trial_000/checkpoint_000003").policies["shared"]
    sets = f"framework={framework}", "stop.iterations=4", "resources.fast_paths=false"
    result = cli("resume", run, *(f"--set={each}" for each in sets))
    assert result.returncode == 0, result.stderr
    resumed = StoredRun.open(run)
    assert resumed.summary.framework == framework and not resumed.study().experiment.env.is_lenient
    new = checkpoint.read(run / "tune/trial_000/checkpoint_000004").policies["shared"]
    assert new["optimizer"]["steps"] > old["optimizer"]["steps"] > 0
    assert new["pool_3_weights"].keys() == new["target"].keys() == new["weights"].keys()


def test_a_custom_model_stays_with_its_framework(framework, tmp_path):
    run = shutil.copytree(STORED / f"format-1/layers-{OTHER[framework]}/ppo", tmp_path / "run")
    for command in (harness.resume, harness.evaluate):
        with pytest.raises(harness.ConfigError, match=r"framework cannot change.*model\.custom"):
            command(run, overrides=[f"framework={framework}"])


def test_a_missing_framework_is_refused_with_the_ways_out(framework, tmp_path):
    if usercode.is_installed(missing := OTHER[framework]):
        pytest.skip("Both frameworks are installed.")
    plain = shutil.copytree(STORED / f"format-5/self-play-{missing}/run", tmp_path / "plain")
    custom = shutil.copytree(STORED / f"format-1/layers-{missing}/ppo", tmp_path / "custom")
    with pytest.raises(harness.ConfigError, match=f"Or add --set framework={framework}"):
        harness.resume(plain, overrides=["stop.iterations=4"])
    with pytest.raises(harness.ConfigError, match=f"model.custom is for {missing}") as raised:
        harness.resume(custom)
    assert "--set framework" not in str(raised.value)
    with pytest.raises(harness.ConfigError, match=r"(?s)model\.custom of .*harness export"):
        harness.load_policy(custom)


def test_adams_moments_follow_their_weights_into_todays_layout(build):
    """With each moment equal to its weight, they must still be equal."""
    for kind in OTHER:
        stored = np.load(STORED / f"format-5/networks-{kind}.npz")
        weights = networks.arrays_of(stored, "only a gru", "weights")
        moments = {
            f"{k}/{n}": w for k in ("means", "squares") for n, w in enumerate(weights.values())
        }
        parts = {"weights": weights, "optimizer": moments | {"steps": np.array(7)}}
        trainer = build(networks.settings_of("only a gru"), paths="planned")
        trainer.load_snapshot(Snapshot(kind, 0, {}, {"shared": parts}))
        state = trainer.learners["shared"].get_state("shared")
        np.testing.assert_equal(
            [*state["optimizer"].values()], [7, *[*state["weights"].values()] * 2]
        )
