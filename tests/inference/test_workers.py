"""The worker processes, and the commands that share their episodes among them."""

import json
import os
import time
from contextlib import closing
from unittest.mock import Mock

import pytest

import harness
from harness import ConfigError, backends, redaction
from harness.hardware.inventory import Machine
from harness.inference import evaluators
from harness.inference.workers.count import WorkerCount, most_workers
from harness.inference.workers.scheduler import Workers
from harness.inference.workers.tasks import Died, Task
from harness.processes import keeper
from harness.runs.reader import StoredRun
from tests.backends.support import settings
from tests.support import case


def run_on(count, method, *arguments, seeds=()):
    """Each process's worker is its index."""
    with closing(Workers(lambda index, *_: index, WorkerCount(count))) as workers:
        task = Task("", "", method, arguments, seeds)
        return workers.run([task], time.monotonic() + 30)[0]


def first_waits_for_last(index, last_is_done, queue):
    played = []
    for (seed,) in queue.chunks():
        while seed == 0 and not last_is_done.exists():
            time.sleep(0.01)
        if seed == 9:
            last_is_done.touch()
        played.append((seed, index))
    return played


def test_a_slow_episode_holds_up_no_other_and_keeps_its_place(tmp_path):
    seeds, indices = zip(
        *run_on(2, first_waits_for_last, tmp_path / "done", seeds=range(10)), strict=True
    )
    assert seeds == tuple(range(10)) and set(indices[1:]) == {1 - indices[0]}


def second_never_starts(index, queue):
    time.sleep(60 * index)
    return [seed for (seed,) in queue.chunks()]


def test_a_worker_that_is_slow_to_start_is_not_waited_for_and_is_ended():
    before = set(keeper.descendants([os.getpid()]))
    assert run_on(2, second_never_starts, seeds=range(4)) == [0, 1, 2, 3]
    assert set(keeper.descendants([os.getpid()])) <= before


def dies_at_one(_, queue):
    return [os._exit(3) if seed == 1 else seed for (seed,) in queue.chunks()]


def test_a_death_costs_only_the_episodes_of_its_process():
    _, lost, *_, last = run_on(1, dies_at_one, seeds=range(5))
    assert isinstance(lost, Died) and "with code 3" in lost and last == 4


def learns_a_secret(_):
    redaction.remember(secret := "MADEUP" + "known-to-a-worker")
    return secret


def test_a_secret_that_a_worker_has_read_is_hidden_here(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())
    assert "MADEUP" not in redaction.blanked(run_on(1, learns_a_secret))


def test_workers_are_added_for_the_work_that_is_left_and_within_memory(monkeypatch):
    monkeypatch.setattr(Machine, "memory", lambda _: 10 << 30)
    count = WorkerCount(32, starts_with_one=True)
    count.update(worked=0.3, begun=30, left=10, keepers=[])
    assert count.now == 1
    count.update(worked=0.3, begun=1, left=40, keepers=[])
    assert count.now == 32
    count.note_memory(2 << 30)
    assert count.now == 3


@pytest.mark.parametrize(
    ("changes", "trained_with", "overrides", "expected"),
    [
        ({}, 0, [], 8),
        ({"resources": {"env_runners": 3}}, 3, [], 3),
        ({"resources": {"env_runners": 3}}, 3, ["resources.env_runners=auto"], 8),
        ({}, 0, ["resources.env_runners=0"], 1),
        ({}, 1, ["env.one_per_process=true"], 1),
        ({}, 2, ["env.one_per_process=true"], 8),
    ],
)
def test_a_simulator_that_may_be_scarce_gets_no_more_workers_than_it_trained_with(
    build, save, monkeypatch, changes, trained_with, overrides, expected
):
    monkeypatch.setattr(Machine, "cores", lambda _: 8)
    path = save(build(settings("variants.py:Paid") | changes))
    plan = {"plan": {"trials": {"trial_000": {"env_runners": trained_with}}}}
    (path / "plan.json").write_text(json.dumps(plan))
    run = StoredRun.open(path)
    assert most_workers(run, run.experiment_of("trial_000", None, overrides)) == expected


@pytest.fixture
def on_cores(monkeypatch):
    """Evaluates with so many workers, which all start at once."""
    monkeypatch.setattr(backends, "can_fork", lambda: True)
    monkeypatch.setattr(evaluators, "WorkerCount", lambda most, **_: WorkerCount(most))

    def on_cores(cores, run, **options):
        monkeypatch.setattr(Machine, "cores", lambda _: cores)
        return harness.evaluate(run, **{"episodes": 8, "explore": True} | options)

    return on_cores


def test_the_results_do_not_depend_on_the_cores(build, save, on_cores):
    noisy = case("workers.py:noisy")
    run = save(build(settings("workers.py:Uneven") | {"baselines": {"noisy": noisy}}))
    assert (scores := on_cores(1, run)) == on_cores(3, run)
    assert len(set(scores["returns"])) == len(set(scores["baselines"]["noisy"]["returns"])) == 8
    assert on_cores(1, run, against=["random", noisy]) == on_cores(
        3, run, against=["random", noisy]
    )


def test_nor_where_the_environment_adds_its_index_to_the_seed(build, save, on_cores):
    run = save(build(settings("workers.py:SeededByIndex")))
    assert on_cores(1, run) == on_cores(3, run)


def test_an_environment_that_fails_beside_another_is_played_alone(build, save, on_cores, tmp_path):
    args = {"lock": str(tmp_path / "lock")}
    (trainer := build(settings("workers.py:Licensed", args=args))).close()
    run = save(trainer)
    together, alone = on_cores(3, run, seed=1000), on_cores(1, run, seed=1000)
    assert "were played again in one" in together["warnings"].pop(0)
    assert together == alone


def test_ctrl_c_says_so_and_ends_the_workers(build, save, on_cores, cli, monkeypatch):
    run, before = save(build(settings("workers.py:Uneven"))), keeper.descendants([os.getpid()])
    monkeypatch.setattr(WorkerCount, "update", Mock(side_effect=KeyboardInterrupt))
    result = cli("evaluate", run)
    assert result.returncode == 130 and "Stopped by signal 2" in result.stderr
    assert set(keeper.descendants([os.getpid()])) <= set(before)


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "native code crashed"), ("error", "ZeroDivisionError")]
)
def test_a_fault_in_a_worker_names_the_line(build, save, on_cores, fault, message):
    run = save(build(settings("workers.py:Uneven")))
    with pytest.raises(ConfigError, match=message) as raised:
        on_cores(2, run, seed=1000, overrides=[f"env.args.fault={fault}"])
    assert "os.abort() if self.fault" in str(raised.value)
