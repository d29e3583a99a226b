import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import ConfigError, HardwareError
from harness.config import Study, Trial
from harness.hardware import Gpu, Inventory, Node
from harness.plan.resources import GIB, MEMORY_PER_LIGHT_RUNNER, Footprint, make_plan
from harness.plan.timing import Workload
from tests.support import experiment


def plan_for(cores=8, gpus=0, trials=1, hooks=None, memory=32, shared=8, work=None, **settings):
    chosen = experiment(**settings)
    study = Study(chosen, tuple(Trial(str(n), {}, n, chosen) for n in range(trials)))
    listed = (Gpu("RTX", 12 * GIB, 9 * GIB),) * gpus
    inventory = Inventory(cores, memory * GIB, int(shared * GIB), listed, "there is none")
    light = Footprint(process=MEMORY_PER_LIGHT_RUNNER)
    workloads = {trial.id: work for trial in study.trials if work}
    return make_plan(study, inventory, hooks or {}, light, workloads)


def sampling_of(cores, batch=2048, preset="standard", **others):
    trial = plan_for(cores, preset=preset, training={"train_batch_size": batch}, **others).trials[
        "0"
    ]
    return trial.env_runners, trial.envs_per_runner, trial.sample_ahead


FREE, LONG_UPDATE = Workload(step=1e-6, passes=1e-5), Workload(step=1e-4, serial_learning=10)
QUICK = Workload(step=5e-5)
SLOW, SHORT_EPISODES = Workload(step=0.015), Workload(episode_steps=100)


@pytest.mark.parametrize(
    ("cores", "settings", "expected"),
    [
        (1, {}, (0, 8, 0)),
        (2, {}, (2, 8, 0.25)),
        (2, {"algorithm": "APPO"}, (2, 8, 1)),
        (2, {"preset": "rllib"}, (2, 8, 0)),
        (2, {"resources": {"env_runners": 2, "sample_ahead": 0}}, (2, 8, 0)),
        (1, {"resources": {"sample_ahead": 0.5}}, (1, 8, 0.5)),
        # A small batch limits the copies, and not the runners.
        (32, {"batch": 512, "work": SLOW, "gpus": 1}, (32, 1, 0.25)),
        (2, {"batch": 128, "work": SLOW}, (2, 1, 0.25)),
        (2, {"batch": 192, "work": SHORT_EPISODES}, (2, 4, 0.25)),
        (2, {"batch": 128, "work": Workload(step=0.015, episode_steps=100)}, (2, 1, 0.25)),
        (64, {"work": SLOW, "memory": 13}, (32, 1, 0.25)),
        # The learner would take longer to collect 32 parts than a runner takes to sample one.
        (32, {"work": QUICK}, (16, 1, 1)),
        (32, {"work": QUICK, "batch": 8192}, (32, 2, 1)),
        # The learner is busy for as long as the runners are, so it has a core.
        (32, {"gpus": 1}, (31, 1, 1)),
        (32, {"gpus": 1, "resources": {"env_runners": 32, "envs_per_runner": 1}}, (32, 1, 0.25)),
        (32, {"gpus": 1, "work": SLOW, "resources": {"act_on": "gpu"}}, (6, 3, 0.25)),
        # One process is as fast.
        (8, {"work": FREE, "batch": 256}, (0, 2, 0)),
        (8, {"work": LONG_UPDATE}, (0, 8, 0)),
        (2, {"batch": 200, "stop": {"iterations": 2}}, (0, 2, 0)),
    ],
)
def test_runners_their_copies_and_how_far_ahead_they_sample(cores, settings, expected):
    assert sampling_of(cores, **settings) == expected


def test_one_trial_takes_a_whole_gpu_and_no_core_is_kept_for_its_learner():
    plan = plan_for(cores=3, gpus=2)
    assert (plan.num_cpus, plan.num_gpus, plan.trials["0"].gpu_memory) == (3, 2, None)
    assert plan.trials["0"].bundles() == [{"CPU": 0.001, "GPU": 1}, *[{"CPU": 0.999}] * 3]


@pytest.mark.parametrize(
    ("cores", "trials", "work", "expected"),
    [
        (2, 3, SLOW, (1, 2)),
        (16, 10, SLOW, (5, 3)),
        (16, 3, SLOW, (3, 5)),
        (16, 100, SLOW, (16, 0)),
        (16, 10, LONG_UPDATE, (10, 0)),
    ],
)
def test_trials_wait_for_others_if_that_fills_the_cores(cores, trials, work, expected):
    plan = plan_for(cores, trials=trials, work=work)
    assert (plan.concurrent_trials, plan.trials["0"].env_runners) == expected


def test_a_sweep_shares_the_gpus():
    plan = plan_for(cores=18, gpus=2, trials=6)
    assert (plan.concurrent_trials, plan.trials["0"].gpus) == (6, 0.3333)
    assert plan.trials["0"].gpu_memory == pytest.approx(2.5 * GIB, rel=1e-3)


def test_shares_are_counted_for_each_gpu():
    assert plan_for(gpus=2, trials=3, resources={"gpus_per_trial": 0.6}).concurrent_trials == 2


@pytest.mark.parametrize(
    ("gpus", "resources", "expected"),
    [
        (0, {"env_runners": 9}, r"each needs a core, and there are 8.\n.*env_runners=8"),
        (0, {"gpus_per_trial": 0.5}, "is 0.5, but there is none"),
        (2, {"gpus_per_trial": 2}, "one GPU at most"),
    ],
)
def test_what_cannot_be_placed_is_refused_with_a_setting_that_fits(gpus, resources, expected):
    with pytest.raises(HardwareError, match=expected):
        plan_for(gpus=gpus, resources=resources)


def test_the_sampler_follows_what_the_settings_need():
    hooks = {"0": "the callback on_episode_step"}
    plan = plan_for(hooks=hooks)
    assert plan.trials["0"].sampler == "rllib"
    assert "the callback on_episode_step needs it" in [choice.reason for choice in plan.choices]
    with pytest.raises(ConfigError, match="on_episode_step needs RLlib's"):
        plan_for(hooks=hooks, sampler="columnar")
    with pytest.raises(ConfigError, match=r"divide the batch of 4000.*Write 5"):
        plan_for(sampler="rllib", resources={"envs_per_runner": 7})


def test_small_shared_memory_is_named():
    assert "raise shm_size" in plan_for(shared=0.0625).choices[-1].reason
    assert plan_for(shared=1).object_store_memory == int(0.8 * GIB)


@given(
    cores=st.integers(1, 128),
    gpus=st.integers(0, 8),
    trials=st.integers(1, 40),
    memory=st.integers(1, 256),
    algorithm=st.sampled_from(["PPO", "APPO"]),
    sampler=st.sampled_from(["columnar", "rllib"]),
    batch=st.integers(1, 20_000),
    share=st.just("auto") | st.floats(0.01, 1),
)
def test_no_plan_oversubscribes_or_changes_the_batch(cores, gpus, batch, share, **others):
    resources = {"gpus_per_trial": share if gpus else "auto"}
    plan = plan_for(
        cores, gpus, training={"train_batch_size": batch}, resources=resources, **others
    )
    trial, at_once = plan.trials["0"], plan.concurrent_trials
    assert 1 <= at_once * sum(bundle["CPU"] for bundle in trial.bundles()) <= cores
    assert trial.learner_threads >= 1
    assert bool(trial.gpus) == bool(gpus)
    if gpus:
        per_gpu = math.ceil(at_once / gpus)
        assert per_gpu * trial.gpus <= 1 + 1e-9
        assert per_gpu * (trial.gpu_memory or 9 * GIB) <= 9 * GIB
    if trial.env_runners:
        assert sum(trial.shares(batch)) == batch
        assert min(trial.shares(batch)) >= trial.envs_per_runner


@given(
    shapes=st.lists(st.tuples(st.integers(0, 32), st.integers(0, 4)), min_size=1, max_size=6),
    trials=st.integers(1, 20),
    algorithm=st.sampled_from(["PPO", "APPO"]),
)
def test_a_plan_for_a_cluster_fits_its_nodes(shapes, trials, algorithm):
    nodes = tuple(Node(str(n), cores, gpus * bool(cores)) for n, (cores, gpus) in enumerate(shapes))
    cores, gpus = sum(n.cores for n in nodes), sum(n.cards for n in nodes)
    chosen = experiment(algorithm=algorithm)
    study = Study(chosen, tuple(Trial(str(n), {}, n, chosen) for n in range(trials)))
    listed = (Gpu("RTX", 12 * GIB, 9 * GIB),) * gpus
    inventory = Inventory(cores, 999 * GIB, 0, listed, nodes=nodes)
    if not cores:
        with pytest.raises(HardwareError, match="No node of the cluster offers a CPU"):
            make_plan(study, inventory)
        return
    plan = make_plan(study, inventory)
    trial = plan.trials["0"]
    assert trial.fits(nodes) and bool(trial.gpus) == bool(gpus)
    assert plan.concurrent_trials * (trial.learner_cpus + trial.env_runners) <= cores
    by_gpus = (n.cards * int(1 / trial.gpus) if gpus else math.inf for n in nodes)
    places = (
        min(n.cores // max(1, trial.learner_cpus), room)
        for n, room in zip(nodes, by_gpus, strict=True)
    )
    assert sum(places) >= plan.concurrent_trials


def test_a_time_limit_on_sampling_gets_a_runner_that_it_can_stop():
    limited = {"env_runners": {"sample_timeout_s": 5}}
    assert plan_for(2, rllib=limited, work=LONG_UPDATE).trials["0"].env_runners == 1


def test_what_needs_the_columnar_sampler_refuses_the_other():
    with pytest.raises(ConfigError, match="critic: central needs the columnar sampler"):
        plan_for(sampler="rllib", model={"critic": "central"})
