"""What the plan knows of a batch's size."""

import json
from dataclasses import replace

import pytest

from harness import HardwareError, check
from harness.config import Study, Trial, load
from harness.hardware import Gpu, Inventory
from harness.models.spec import NetworkSpec
from harness.plan import memory
from harness.plan.resources import GIB, Footprint, TrialPlan, make_plan
from harness.probing.probe import probe_env
from tests.backends.support import LSTM, add_advantages, attentive, gradient_steps, sample, settings
from tests.support import case, experiment, write

PICTURES = {
    "preset": "rllib",
    "env": {"source": case("teamwork.py:Pictures")},
    "resources": {"gpu": "none"},
}


@pytest.mark.parametrize(
    "config",
    [
        settings("tasks.py:Dials", model={"free_log_std": True}, minibatch_size=100),
        settings("tasks.py:Spot", model=LSTM),
        attentive(critic="central"),
    ],
    ids=["dense", "convolutions and an LSTM", "attention"],
)
def test_the_figures_are_those_of_a_real_iteration(build, config):
    trainer = build(config)
    spec, result = trainer.spec, trainer.step().row()["policies"]["shared"]
    cost = memory.cost_of(spec.experiment, spec.layout, spec.plan).policies["shared"]
    assert (cost.rows, cost.gradient_steps) == (result["rows"], result["gradient_steps"])
    assert gradient_steps(trainer) == cost.gradient_steps
    model = spec.experiment.settings_of("shared").model
    weights = sum(each.size for each in trainer.learners["shared"].get_weights("shared").values())
    assert NetworkSpec.of(spec.layout.policies["shared"], model).weight_count == weights
    rows = add_advantages(trainer, "shared", sample(trainer, 120)["shared"]).columns
    assert cost.batch_memory == pytest.approx(2 * sum(a.nbytes for a in rows.values()), rel=0.3)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["training.train_batch_size=100_000_000"], "training.train_batch_size"),
        (["model.fcnet_hiddens=[1000000,1000000]"], "model.fcnet_hiddens"),
        (["model.use_lstm=true", "model.lstm_cell_size=1000000"], "model.lstm_cell_size"),
        (
            [
                f"env.source={case('teamwork.py:Pictures')}",
                "env.args.ballast=20_000_000",
                "training.train_batch_size=1_000_000",
                "resources.envs_per_runner=1_000_000",
                "resources.env_runners=0",
            ],
            "resources.envs_per_runner",
        ),
    ],
)
def test_what_no_ram_holds_is_refused_and_the_setting_is_named(tmp_path, overrides, named):
    path = write(tmp_path, PICTURES)
    with pytest.raises(HardwareError, match=f"(?s)needs at least .* GiB of RAM.*{named}"):
        check(path, overrides=overrides)


def test_what_the_gpu_cannot_hold_is_refused(tmp_path):
    policies = {"p": {"agents": "*", "model": {"fcnet_hiddens": [20_000, 20_000]}}}
    path = write(
        tmp_path,
        {"preset": "rllib", "env": {"source": case("tasks.py:Steady")}, "policies": policies},
    )
    chosen, plan = load(path).experiment, TrialPlan(gpus=1)
    inventory = Inventory(8, 999 * GIB, 0, (Gpu("RTX", 12 * GIB, 8 * GIB),))
    # Two towers of 4e8 weights, each with a gradient and two moments, in 4 bytes.
    with pytest.raises(HardwareError, match=r"12.0 GiB of GPU memory, and can have 8.0"):
        memory.refuse_excess(memory.cost_of(chosen, probe_env(chosen), plan), plan, inventory)


def test_the_command_shows_the_figures_and_exits_3(cli, tmp_path):
    path = write(tmp_path, PICTURES)
    # 4,000 steps of four agents, each 84 x 84 x 3 bytes, or as many floats held twice.
    assert "shared        16,000  324 MiB       3,750" in cli("check", path).stdout
    as_floats = cli("check", path, "--set", "resources.fast_paths=false")
    assert "shared        16,000  2.5 GiB       3,750" in as_floats.stdout
    result = cli("check", path, "--json", "--set", "training.train_batch_size=100_000_000")
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (3, False)


def plan_for(inventory, trials=4, footprint=(0, 0), **others):
    chosen = experiment(**others)
    study = Study(chosen, tuple(Trial(str(n), {}, n, chosen) for n in range(trials)))
    return make_plan(study, inventory, {}, Footprint(*footprint))


MACHINE = Inventory(8, 32 * GIB, 8 * GIB)
WITH_GPU = replace(MACHINE, gpus=(Gpu("RTX", 12 * GIB, 9 * GIB),))


def test_large_trials_run_fewer_at_once():
    assert plan_for(MACHINE, footprint=(12 * GIB, 0)).concurrent_trials == 2
    assert plan_for(WITH_GPU, footprint=(0, 3 * GIB)).trials["0"].gpus == 1
    assert plan_for(MACHINE, 1, footprint=(GIB, 0, 9 * GIB)).trials["0"].env_runners == 3


@pytest.mark.parametrize(
    ("limit", "asked", "threads"), [(None, "auto", 8), (1, "auto", 1), (99, "auto", 8), (1, 3, 3)]
)
def test_the_learners_threads_follow_the_setting_and_then_the_variable(limit, asked, threads):
    plan = plan_for(replace(MACHINE, thread_limit=limit), 1, resources={"learner_threads": asked})
    assert plan.trials["0"].learner_threads == threads


def test_more_threads_than_cores_are_refused():
    with pytest.raises(HardwareError, match="learner_threads=8"):
        plan_for(MACHINE, resources={"learner_threads": 9})


@pytest.mark.parametrize(
    ("inventory", "trials", "at_once", "holds", "num_cpus"),
    [(MACHINE, 20, 8, True, 20), (MACHINE, 40, 8, False, 8), (WITH_GPU, 6, 4, False, 8)],
)
def test_pbt_keeps_its_population_if_memory_allows(inventory, trials, at_once, holds, num_cpus):
    plan = plan_for(inventory, trials, search={"scheduler": "pbt"})
    assert (plan.concurrent_trials, plan.holds_population, plan.num_cpus) == (
        at_once,
        holds,
        num_cpus,
    )
    assert plan.trials["0"].finish_episodes_every == (None if holds else 5)
