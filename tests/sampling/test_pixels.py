"""Images that stay bytes until a network reads them."""

import tracemalloc

import numpy as np
import pytest

import harness
from harness import TrialError
from tests.backends.support import LSTM, add_advantages, assert_learn_alike, sample, settings
from tests.placement.models import with_custom
from tests.support import case, write

CASES = {
    "two pictures and numbers": ("batched.py:Camera", "PPO", {}, {}),
    "stacked, recurrent": ("batched.py:Camera", "APPO", LSTM, {"frame_stack": 3, "agent_id": True}),
    "several agents": ("tasks.py:Spot", "PPO", {}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_bytes_learn_as_floats_do(build, name):
    source, algorithm, model, env = CASES[name]
    config = settings(source, algorithm, None, model, train_batch_size=60, minibatch_size=40)
    config["env"] |= env
    config["rllib"]["env_runners"] = {"rollout_fragment_length": 11}
    as_bytes = build(config, paths="planned", envs_per_runner=2)
    assert as_bytes.spec.paths.keeping_bytes == {"shared"}
    assert_learn_alike(as_bytes, build(config, envs_per_runner=2), iterations=2, tolerance=1e-3)


def test_a_custom_model_gets_the_same_floats(build, framework):
    config = with_custom(
        "torch_code.py:Plain" if framework == "torch" else "tensorflow_misplaced.py:PinsAVariable"
    )
    config["env"] = {"source": case("tasks.py:Spot")}
    assert_learn_alike(build(config, paths="planned"), build(config), iterations=2, tolerance=1e-3)


def test_a_row_is_held_once_as_bytes(build):
    config = settings(
        "teamwork.py:Pictures", model={"conv_filters": [[2, 8, 8]]}, minibatch_size=16
    )
    trainer = build(config, paths="planned")
    sample(trainer, 4)
    tracemalloc.start()
    rollout = add_advantages(trainer, "shared", sample(trainer, 250)["shared"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rollout.store["pixels"].dtype == np.uint8 and not rollout.columns["obs"].size
    assert len(rollout) * 84 * 84 * 3 <= rollout.store["pixels"].nbytes > peak / 1.2


def test_an_image_that_is_not_of_bytes_stays_float_or_names_the_fix(build):
    trainer = build(settings("batched.py:Camera", args={"floats_from": 3}), paths="planned")
    assert not trainer.spec.paths.keeping_bytes and trainer.step().row()["env_steps"] == 120
    late = settings("batched.py:Camera", args={"floats_from": 100}) | {"recovery": {"restarts": 0}}
    with pytest.raises(TrialError, match=r"no longer whole numbers.*fast_paths: false"):
        build(late, paths="planned").step().row()


@pytest.mark.parametrize(
    ("source", "overrides", "images"),
    [
        ("teamwork.py:Pictures", [], "float32"),
        ("teamwork.py:Pictures", ["env.frame_stack=4"], "bytes"),
        ("teamwork.py:Pictures", ["env.frame_stack=4", "training.train_batch_size=64"], "float32"),
        ("teamwork.py:Pictures", ["env.frame_stack=4", "env.normalize=true"], "float32"),
        (
            "teamwork.py:Pictures",
            ["search.space={training.train_batch_size: {grid: [4096]}}"],
            "bytes",
        ),
        ("tasks.py:Spot", [], "float32"),
    ],
)
def test_the_preset_normalises_all_but_large_images(tmp_path, source, overrides, images):
    file = write(tmp_path, {"preset": "standard", "env": {"source": case(source)}})
    choices = harness.check(file, overrides=overrides)["plan"]["choices"]
    assert [each["value"] for each in choices if each["what"] == "images"] == [images]


@pytest.mark.parametrize("normalize", [True, False])
def test_a_warm_start_under_the_preset_keeps_its_runs_normalisation(
    build, save, tmp_path, normalize
):
    env = {"source": case("teamwork.py:Pictures")}
    run = save(trainer := build({"preset": "standard", "env": env | {"normalize": normalize}}))
    config = {"preset": "standard", "env": env, "init_from": str(run)}
    file = write(tmp_path, config | {"framework": trainer.spec.experiment.framework}, "warm.yaml")
    choices = harness.check(file)["plan"]["choices"]
    assert any(each["value"] == ("float32" if normalize else "bytes") for each in choices)
