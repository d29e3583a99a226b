"""No trial waits in silence, or for ever."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import harness
from harness.hardware import Node
from harness.plan import TrialPlan
from harness.training.preflight import slow_check
from harness.training.tune.watchdog import Watchdog
from tests.support import ROOT, USERS_ENVIRONMENT, case, write
from tests.training.test_runs import SMALL, summary

BIG = {"trial_000": TrialPlan(env_runners=3, gpus=1)}
SMALL_NODE, GPU_NODE = Node("small", 8), Node("gpu", 1, 1)


def watch(nodes=(), autoscaler_capacity=(), listening=None):
    words = []
    recorder = SimpleNamespace(
        listener=SimpleNamespace(on_message=words.append),
        warn=lambda name, text: words.append(f"Warning: {text}"),
        entries={"a": SimpleNamespace(iterations=7)},
    )
    return Watchdog(recorder, lambda: nodes, lambda: autoscaler_capacity, listening), words


def test_a_trial_that_fits_nowhere_is_ended_after_a_grace():
    watchdog, _ = watch([SMALL_NODE])
    assert [watchdog.check([], BIG, now) for now in (0, 19)] == [None, None]
    assert watchdog.check([], BIG, 20) == (
        "trial_000 needs 1 CPUs and 1 GPUs on one node, and 3 more CPUs anywhere, and can never "
        "be placed. Ray has: small with 8 CPUs and 0 GPUs."
    )


@pytest.mark.parametrize(
    ("nodes", "autoscaler_capacity", "running", "on_message"),
    [
        ([SMALL_NODE, GPU_NODE], [], [], "Waiting for Ray to free or start them."),
        ([SMALL_NODE], [SMALL_NODE, GPU_NODE], [], "Waiting for the cluster to grow."),
        ([SMALL_NODE], [], ["a"], None),
    ],
    ids=["another job", "scaling up", "our own queue"],
)
def test_an_ordinary_wait_is_told_of_and_not_ended(nodes, autoscaler_capacity, running, on_message):
    watchdog, words = watch(nodes, autoscaler_capacity)
    assert not any(watchdog.check(running, BIG, now) for now in range(130))
    assert [word.endswith(on_message) for word in words] == [True] * 2 * bool(on_message)


def test_a_stall_is_judged_by_the_trials_own_pace():
    watchdog, words = watch()
    watchdog.heartbeat("a", 20, now=0)
    for now in range(200):
        watchdog.check(["a"], {}, now)
    assert words[0].startswith(
        "Warning: Stalled: iteration 8 of a has taken 100 s, and the others about 20"
    )
    assert words[1:] == ["Waiting for iteration 8 of a: no news for 160 s."]


def test_a_server_with_no_clients_says_where_it_listens():
    watchdog, words = watch(listening="http://127.0.0.1:9900")
    watchdog.heartbeat("a", now=0)
    watchdog.check(["a"], {}, 30)
    assert words[0].startswith("Waiting for clients at http://127.0.0.1:9900")


def test_a_check_that_hangs_says_where(monkeypatch):
    monkeypatch.setattr(slow_check, "SECONDS_BETWEEN_WORDS", 0.05)
    words = []

    def my_slow_reset():
        while not words:
            time.sleep(0.01)

    with slow_check.report_if_slow(SimpleNamespace(on_message=words.append)):
        my_slow_reset()
    assert f"now in my_slow_reset() at {__file__}" in words[0]


def test_the_python_api_logs_a_wait(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(slow_check, "SECONDS_BETWEEN_WORDS", 0.001)
    harness.check(write(tmp_path, SMALL | {"env": {"source": case("tasks.py:Steady")}}))
    assert any(r.name == "harness" and "Still checking" in r.message for r in caplog.records)


@pytest.mark.ray
def test_the_python_api_tells_of_the_cpu_and_of_warnings_and_prints_nothing_else(tmp_path):
    settings = SMALL | {"env": {"source": "airnet", "args": {"max_steps": 10_000}}}
    program = f"import harness; harness.train({str(write(tmp_path, settings))!r})"
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=USERS_ENVIRONMENT,
        timeout=400,
    )
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
    assert result.stderr.count("The learner runs on the CPU: resources.gpu is none") == 1
    assert result.stderr.count("Warning: No episode has ended") == 1


@pytest.mark.ray
def test_a_real_trial_that_ray_cannot_place_ends_the_run_with_exit_3(tmp_path):
    # The plan is sound, and Ray is then started with less, as if a node had gone.
    program = """
import dataclasses
from harness.cli.app import app
from harness.cluster import local
from harness.training.tune import watchdog
start, watchdog.GRACE_SECONDS = local._start, 2
local._start = lambda plan, temp: start(dataclasses.replace(plan, num_cpus=0), temp)
app()"""
    path = write(tmp_path, SMALL | {"env": {"source": case("tasks.py:Steady")}})
    line = [sys.executable, "-c", program, "train", path, "--out", tmp_path / "run"]
    result = subprocess.run(
        line, capture_output=True, text=True, env=USERS_ENVIRONMENT, timeout=300
    )
    assert result.returncode == 3
    assert "can never be placed" in result.stderr
    assert "can never be placed" in summary(tmp_path / "run")["trials"][0]["error"]


@pytest.mark.ray
@pytest.mark.parametrize("cards", [*(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2)), 8])
def test_real_ray_places_the_plans_bundles_and_not_one_more(cards):
    line = [sys.executable, "-m", "tests.training.placing", str(cards)]
    env = {k: v for k, v in USERS_ENVIRONMENT.items() if k != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(line, capture_output=True, text=True, env=env, cwd=ROOT, timeout=300)
    assert result.returncode == 0, result.stderr
    for sweep, per_card in zip(json.loads(result.stdout.splitlines()[-1]), (1, 3), strict=True):
        assert (sweep["placed"], sweep["one_more"]) == ([True] * per_card * cards, False)
        assert sweep["seen"][0].isdigit() and sweep["seen"][1] == ""


def test_workers_do_not_give_way_to_every_other_program(shared_ray):
    import ray

    assert ray.get(ray.remote(num_cpus=0)(lambda: os.nice(0)).remote()) == os.nice(0)
