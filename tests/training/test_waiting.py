"""A long wait is reported, and one that can never end stops the run."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import harness
from harness import processes
from harness.checks import slow_check
from harness.cluster import local, remote
from harness.config import Trial
from harness.hardware import Node
from harness.plan.resources import TrialPlan
from harness.runs.summary import TrialSummary
from harness.training.tune.state import TrialState
from harness.training.tune.watchdog import Watchdog
from tests.shared_ray import lent
from tests.support import case, experiment, write
from tests.training.test_runs import SMALL, summary

BIG = {"trial_000": TrialPlan(env_runners=3, gpus=1)}
SMALL_NODE, GPU_NODE = Node("small", 8), Node("gpu", 1, 1)


@pytest.fixture
def trial():
    summary = TrialSummary("a", {}, 0, "columnar", iterations=7)
    return TrialState(Trial("a", {}, 0, experiment()), summary)


def watch(nodes=(), autoscaler_capacity=(), listening=None):
    messages = []
    recorder = SimpleNamespace(
        listener=SimpleNamespace(on_message=messages.append),
        warn=lambda state, text: messages.append(f"Warning: {text}"),
    )
    return Watchdog(recorder, lambda: nodes, lambda: autoscaler_capacity, listening), messages


def test_a_trial_that_fits_nowhere_is_ended_after_a_grace_period():
    watchdog, _ = watch([SMALL_NODE])
    assert [watchdog.check([], BIG, now) for now in (0, 19)] == [None, None]
    assert watchdog.check([], BIG, 20) == (
        "trial_000 needs 4 CPUs, with 1 of them and 1 GPUs on one node, and can never "
        "be placed. Ray has: small with 8 CPUs and 0 GPUs."
    )


@pytest.mark.parametrize(
    ("nodes", "autoscaler_capacity", "is_one_running", "ending"),
    [
        ([SMALL_NODE, GPU_NODE], [], False, "Waiting for Ray to free or start them."),
        ([SMALL_NODE], [SMALL_NODE, GPU_NODE], False, "Waiting for the cluster to grow."),
        ([SMALL_NODE], [], True, None),
    ],
    ids=["another job", "scaling up", "our own queue"],
)
def test_an_ordinary_wait_is_reported_and_not_ended(
    nodes, autoscaler_capacity, is_one_running, ending, trial
):
    watchdog, messages = watch(nodes, autoscaler_capacity)
    assert not any(watchdog.check([trial] * is_one_running, BIG, now) for now in range(130))
    assert [word.endswith(ending) for word in messages] == [True] * 2 * bool(ending)


def test_a_stall_is_judged_by_the_trials_own_pace(trial):
    watchdog, messages = watch()
    watchdog.heartbeat(trial, 20, now=0)
    for now in range(200):
        watchdog.check([trial], {}, now)
    assert messages[0].startswith(
        "Warning: Stalled: iteration 8 of a has taken 100 s, and the others about 20"
    )
    assert messages[1:] == ["Waiting for iteration 8 of a: no news for 160 s."]


def test_a_server_with_no_clients_says_where_it_listens(trial):
    watchdog, messages = watch(listening="http://127.0.0.1:9900")
    watchdog.heartbeat(trial, now=0)
    watchdog.check([trial], {}, 30)
    assert messages[0].startswith("Waiting for clients at http://127.0.0.1:9900")


def test_a_check_that_hangs_says_where(monkeypatch):
    monkeypatch.setattr(slow_check, "REPEAT_SECONDS", 0.05)
    messages = []

    def my_slow_reset():
        while not messages:
            time.sleep(0.01)

    with slow_check.report_if_slow(messages.append):
        my_slow_reset()
    assert f"now in my_slow_reset() at {__file__}" in messages[0]


def test_a_fork_that_hangs_says_where(monkeypatch, tmp_path):
    monkeypatch.setattr(slow_check, "REPEAT_SECONDS", 0.05)

    def my_slow_reset():
        time.sleep(0.3)

    with slow_check.report_if_slow((tmp_path / "said").write_text):
        processes.isolated(my_slow_reset)
    assert f"now in my_slow_reset() at {__file__}" in (tmp_path / "said").read_text()


def test_a_command_that_plays_slowly_says_where(monkeypatch, cli, build, save):
    run = save(build(SMALL | {"env": {"source": case("tasks.py:Steady")}}))
    monkeypatch.setattr(slow_check, "REPEAT_SECONDS", 0.002)
    assert "Still playing after" in cli("evaluate", run, "--episodes", 2).stderr


def test_the_python_api_logs_a_wait(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(slow_check, "REPEAT_SECONDS", 0.001)
    harness.check(write(tmp_path, SMALL | {"env": {"source": case("tasks.py:Steady")}}))
    assert any(r.name == "harness" and "Still checking" in r.message for r in caplog.records)


@pytest.mark.ray
def test_a_real_trial_that_ray_cannot_place_ends_the_run_with_exit_3(cli, monkeypatch, tmp_path):
    # The plan is sound, and Ray then has less, as if a node had gone.
    monkeypatch.setattr(local, "private_ray", lambda plan, *_: lent(replace(plan, num_cpus=0)))
    monkeypatch.setattr(remote, "nodes", lambda: [Node("gone", 0)])
    monkeypatch.setattr("harness.training.tune.watchdog.GRACE_SECONDS", 0.5)
    path = write(tmp_path, SMALL | {"env": {"source": case("tasks.py:Steady")}})
    result = cli("train", path, "--out", tmp_path / "run")
    assert result.returncode == 3
    assert "can never be placed" in result.stderr
    assert "can never be placed" in summary(tmp_path / "run")["trials"][0]["error"]
