"""Signals, hangs and other accidents during a run."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from harness import evaluate
from harness.processes import keeper
from harness.runs import checkpoint
from tests.support import case, command, write
from tests.training.test_resume import rows
from tests.training.test_runs import ENV, SMALL, processes_in, summary, training

pytestmark = pytest.mark.ray
ENDLESS = SMALL | {"env": {"source": case("tasks.py:Steady")}, "stop": {"time": "5m"}}
ENDLESS["checkpoint"] = {"every": 10**6}


def with_short_waits(**seconds):
    """The command, reporting a long iteration at once, and with those limits for a stop."""
    program = f"""
from harness.cli import display
from harness.cluster import local
from harness.cli.app import app
from harness.training.tune import watchdog
watchdog.LONG_ITERATION, display.SECONDS_BETWEEN_LINES = 1, 0.5
local.ENVIRONMENT["TUNE_FORCE_TRIAL_CLEANUP_S"] = "2"
vars(watchdog).update({seconds})
app()"""
    return [sys.executable, "-c", program]


def is_saved(run):
    trial = summary(run)["trials"][0]
    saved = checkpoint.read(run / trial["checkpoint"]).iteration
    return [row["iterations"] for row in rows(run)] == list(range(1, saved + 1))


def wait_for_more(run):
    target, deadline = summary(run)["trials"][0]["iterations"] + 5, time.monotonic() + 60
    while summary(run)["trials"][0]["iterations"] < target:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_sweep_outlasts_its_reader_a_hangup_and_a_suspension_and_ctrl_c_saves_it(cli, tmp_path):
    run, two_cores = tmp_path / "run", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    # The first trial's runners take both cores, so the second trial is still queued.
    settings = ENDLESS | {"seeds": [0, 5], "resources": {"gpu": "none", "env_runners": 2}}
    program = ["nohup", "taskset", "-c", two_cores, *command()]
    with training(tmp_path, settings, program=program) as child:
        child.stdout.close()
        os.killpg(child.pid, signal.SIGHUP)
        wait_for_more(run)
        pids = [int(path.split(b"/")[2]) for path in processes_in(tmp_path)]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            subprocess.run(["kill", f"-{number}", *map(str, pids)], capture_output=True)
            time.sleep(6 if number == signal.SIGSTOP else 0)
        wait_for_more(run)
        assert summary(run)["status"] == "running"
        os.killpg(child.pid, signal.SIGINT)
        assert child.wait(60) == 130
        assert child.stderr.read().endswith("To continue: harness resume run\n")
    first, second = summary(run)["trials"]
    assert {each["status"] for each in (summary(run), first, second)} == {"interrupted"}
    assert first["checkpoint_iteration"] == first["iterations"] and second["seed"] == 5
    assert is_saved(run) and not processes_in(tmp_path)
    totals = [row["seconds"]["total"] for row in rows(run)]
    assert max(b - a for a, b in pairwise(totals)) < 5

    changes = ("--set", "stop.iterations=2", "--set", "resources.env_runners=0")
    assert cli("resume", run, *changes).returncode == 0
    assert [(trial["status"], trial["iterations"]) for trial in summary(run)["trials"]] == [
        ("finished", first["iterations"]),
        ("finished", 2),
    ]


def test_sigterm_while_ray_starts_leaves_no_process(tmp_path):
    with training(tmp_path, ENDLESS, until="Starting Ray") as child:
        while not any(b"raylet" in name for name in names_in(tmp_path)):
            time.sleep(0.05)
        child.terminate()
        assert child.wait(60) == 143
    assert summary(tmp_path / "run")["status"] == "interrupted"
    assert not processes_in(tmp_path)


def test_a_signal_to_every_process_saves_the_run(tmp_path):
    settings = ENDLESS | {"env": {"source": case("teamwork.py:Stuck"), "args": {"flag": "flag"}}}
    with training(tmp_path, settings) as child:
        (tmp_path / "flag").touch()
        time.sleep(1)
        others = {int(path.split(b"/")[2]) for path in processes_in(tmp_path)} - {child.pid}
        subprocess.run(["kill", str(child.pid), *map(str, others)])
        assert child.wait(60) == 143
        assert "is not ending" not in child.stdout.read()  # The user's code gets the signal too.
    (trial,) = summary(tmp_path / "run")["trials"]
    assert (trial["status"], trial["error"], trial["faults"]) == ("interrupted", None, 0)
    assert is_saved(tmp_path / "run") and not processes_in(tmp_path)


@pytest.mark.parametrize("victim", ["group", "keeper"])
def test_sigkill_leaves_no_process_and_no_temporary_folder(tmp_path, victim):
    (temp := tmp_path / "temp").mkdir()
    with training(tmp_path, ENDLESS, program=["env", f"TMPDIR={temp}", *command()]) as child:
        assert list(temp.glob("harness-*"))
        if victim == "group":
            os.killpg(child.pid, signal.SIGKILL)
        else:
            os.kill(keeper.descendants([child.pid])[0], signal.SIGKILL)
    deadline = time.monotonic() + 20
    while processes_in(tmp_path) or list(temp.glob("harness-*")):
        assert time.monotonic() < deadline, (names_in(tmp_path), list(temp.iterdir()))
        time.sleep(0.2)


def names_in(folder):
    files = (path.replace(b"cwd", b"comm") for path in processes_in(folder))
    return subprocess.run(["cat", *files], capture_output=True, input=b"").stdout.split()


def test_an_endless_evaluation_is_reported_and_a_stop_saves_its_iteration(tmp_path):
    settings = ENDLESS | {"evaluation": {"every": 1, "episodes": 1}}
    settings["env"] = {"source": case("teamwork.py:Endless")}
    program, until = with_short_waits(EVALUATION_SECONDS=1), "an evaluation episode has not ended"
    with training(tmp_path, settings, until, program) as child:
        child.terminate()
        assert child.wait(60) == 143
        assert "Iteration 1 has no evaluation" in child.stdout.read()
    (row,) = rows(tmp_path / "run")
    assert "evaluation" not in row and is_saved(tmp_path / "run")


def test_a_hung_runner_is_reported_and_a_stop_saves_the_learner(tmp_path):
    settings = ENDLESS | {"resources": {"gpu": "none", "env_runners": 1}}
    settings["env"] = {"source": case("teamwork.py:Stuck"), "args": {"flag": "flag"}}
    with training(tmp_path, settings, program=with_short_waits(MIN_WAIT_SECONDS=2)) as child:
        (tmp_path / "flag").touch()
        pattern = r"waiting for runner 1; runner 1 is sampling .* in step\(\) at .*teamwork.py:\d+"
        assert any(re.search(pattern, line) for line in child.stdout)
        child.terminate()
        assert child.wait(60) == 143
        assert "is not ending" in child.stdout.read()
    assert is_saved(tmp_path / "run") and not processes_in(tmp_path)


def test_a_run_whose_folder_is_deleted_is_saved_beside_it(cli, tmp_path):
    with training(tmp_path, ENDLESS) as child:
        wait_for_more(tmp_path / "run")
        child.send_signal(signal.SIGSTOP)  # Or rm may find a new file in a folder it emptied.
        time.sleep(0.5)
        subprocess.run(["rm", "-rf", tmp_path / "run"], check=True)
        child.send_signal(signal.SIGCONT)
        assert child.wait(60) == 1
        error = child.stderr.read()
    (run,) = (each for each in tmp_path.iterdir() if each.is_dir())
    assert run.name == "run-rescued"
    assert str(run) in error and "Traceback" not in error
    assert is_saved(run) and len(rows(run)) > 5
    assert len((run / "tune/trial_000/progress.csv").read_text().splitlines()) == 1 + len(rows(run))
    assert evaluate(run, episodes=1)["return_mean"] == 16
    assert cli("resume", run, "--set", "stop.iterations=5").returncode == 0
    assert summary(run)["status"] == "finished"


def test_the_python_api_prints_only_warnings_and_leaves_ray_to_the_user(tmp_path):
    long_episodes = {"source": "airnet", "args": {"max_steps": 10_000}}
    path = write(tmp_path, SMALL | {"env": long_episodes, "stop": {"iterations": 2}})
    program = f"""
import os, harness
import ray
from harness.cluster import local, ray_patches
# Stock Ray would query the cloud metadata addresses.
with ray_patches.starting_a_node(), ray_patches.loopback_only():
    os.environ.update(local.LOOPBACK)
    ray.init(num_cpus=1, include_dashboard=False)
before = dict(os.environ)
print(harness.train({str(path)!r}, out="first").summary["status"])
assert dict(os.environ) == before
assert ray.get(ray.remote(lambda: 3).remote()) == 3
ray.shutdown()
"""
    env = ENV | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=env, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    (printed,) = result.stdout.strip().splitlines()
    assert printed == "finished"
    assert result.stderr.count("The learner runs on the CPU: resources.gpu is none") == 1
    assert result.stderr.count("Warning: No episode has ended") == 1
    plan = json.loads((tmp_path / "first/plan.json").read_text())["plan"]
    assert plan["trials"]["trial_000"]["learner_threads"] == 1
