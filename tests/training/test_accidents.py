"""What users do to a run while it trains."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise

import pytest

from harness import evaluate, resume
from harness.runs import checkpoint
from tests.support import CASES, ROOT, USERS_ENVIRONMENT, case, command, harness, write
from tests.training.test_resume import rows
from tests.training.test_runs import SMALL, processes_in, summary

pytestmark = pytest.mark.ray
ENDLESS = SMALL | {"env": {"source": case("tasks.py:Steady")}, "stop": {"time": "5m"}}
ENDLESS["checkpoint"] = {"every": 10**6}
ENV = USERS_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}


@contextmanager
def training(folder, settings, until="iteration 1,", wrapper=()):
    line = ["env", "--default-signal=HUP", *wrapper]  # The tests may themselves run under nohup.
    line += command("train", write(folder, settings), "--out", "run")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(
        line, text=True, env=ENV, cwd=folder, start_new_session=True, **pipes
    ) as child:
        try:
            assert any(until in each for each in child.stdout), child.stderr.read()
            yield child
        finally:
            child.kill()


def is_saved(run):
    trial = summary(run)["trials"][0]
    saved = checkpoint.read(run / trial["checkpoint"]).iteration
    return [row["iterations"] for row in rows(run)] == list(range(1, saved + 1))


def wait_for_more(run):
    target, deadline = summary(run)["trials"][0]["iterations"] + 5, time.monotonic() + 60
    while summary(run)["trials"][0]["iterations"] < target:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_edits_during_a_sweep_reach_no_trial_and_no_runner(tmp_path):
    files = {
        "mine.py": "from pathlib import Path\nfrom tests.cases.teamwork import Paid\n"
        "def make():\n    from bonus import BONUS\n"
        "    return Paid(1 + BONUS + int((Path(__file__).parent / 'wage.txt').read_text()))\n",
        "bonus.py": "BONUS = 2",
        "wage.txt": "4",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    settings = SMALL | {"env": {"source": "mine.py:make"}, "seeds": [0, 1]}
    settings |= {"stop": {"iterations": 1}, "resources": {"gpu": "none", "env_runners": 1}}
    with training(tmp_path, settings, until="Starting Ray") as child:
        for name, text in files.items():
            (tmp_path / name).write_text(re.sub(r"\d", "1000", text))
        assert child.wait(300) == 0, child.stderr.read()
    assert [trial["return_mean"] for trial in summary(tmp_path / "run")["trials"]] == [16 * 7] * 2
    assert {each.name: each.read_text() for each in tmp_path.glob("run/source/*.*")} == files


def test_data_beside_the_code_travels_and_the_table_has_the_evaluation(tmp_path):
    (home := tmp_path / "home").mkdir()
    for file in CASES.glob("data_beside_code.*"):
        shutil.copy(file, home)
    settings = SMALL | {"env": {"source": "data_beside_code.py:make"}, "stop": {"iterations": 2}}
    settings["evaluation"] = {"every": 2, "episodes": 1}
    assert harness("train", write(home, settings), "--out", home / "run").returncode == 0
    run = (home / "run").rename(tmp_path / "moved")
    shutil.rmtree(home)
    with (run / "tune/trial_000/progress.csv").open() as table:
        column = [row["evaluation/return_mean"] for row in csv.DictReader(table)]
    assert column == ["", str(rows(run)[1]["evaluation"]["return_mean"])]
    assert evaluate(run, episodes=1)["return_mean"] > 5
    assert resume(run).summary["status"] == "finished"


def test_a_run_outlasts_its_reader_a_hangup_under_nohup_and_a_suspension(tmp_path):
    run = tmp_path / "run"
    with training(tmp_path, ENDLESS, wrapper=["nohup"]) as child:
        child.stdout.close()
        os.killpg(child.pid, signal.SIGHUP)
        wait_for_more(run)
        all_policies = [int(path.split(b"/")[2]) for path in processes_in(tmp_path)]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            subprocess.run(["kill", f"-{number}", *map(str, all_policies)], capture_output=True)
            time.sleep(6 if number == signal.SIGSTOP else 0)
        wait_for_more(run)
        os.killpg(child.pid, signal.SIGINT)
        assert child.wait(60) == 130
    assert is_saved(run) and summary(run)["status"] == "interrupted"
    totals = [row["seconds"]["total"] for row in rows(run)]
    assert max(b - a for a, b in pairwise(totals)) < 5


def test_sigterm_while_ray_starts_leaves_no_process(tmp_path):
    with training(tmp_path, ENDLESS, until="Starting Ray") as child:
        while not any(b"raylet" in name for name in names_in(tmp_path)):
            time.sleep(0.05)
        child.terminate()
        assert child.wait(60) == 143
    assert summary(tmp_path / "run")["status"] == "interrupted"
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_saves_the_run(tmp_path, number):
    settings = ENDLESS | {"env": {"source": case("teamwork.py:Stuck"), "args": {"flag": "flag"}}}
    with training(tmp_path, settings) as child:
        (tmp_path / "flag").touch()
        time.sleep(1)
        others = {int(path.split(b"/")[2]) for path in processes_in(tmp_path)} - {child.pid}
        subprocess.run(["kill", f"-{number}", str(child.pid), *map(str, others)])
        assert child.wait(60) == 128 + number
        assert "is not ending" not in child.stdout.read()  # The user's code gets the signal too.
    (trial,) = summary(tmp_path / "run")["trials"]
    assert (trial["status"], trial["error"], trial["faults"]) == ("interrupted", None, 0)
    assert is_saved(tmp_path / "run") and not processes_in(tmp_path)


def names_in(folder):
    files = (path.replace(b"cwd", b"comm") for path in processes_in(folder))
    return subprocess.run(["cat", *files], capture_output=True, input=b"").stdout.split()


def test_an_endless_evaluation_is_named_and_a_stop_saves_its_iteration(tmp_path, framework):
    settings = ENDLESS | {"framework": framework, "evaluation": {"every": 1, "episodes": 1}}
    settings["env"] = {"source": case("teamwork.py:Endless")}
    with training(tmp_path, settings, until="an evaluation episode has not ended") as child:
        child.terminate()
        assert child.wait(60) == 143
        assert "Iteration 1 has no evaluation" in child.stdout.read()
    (row,) = rows(tmp_path / "run")
    assert "evaluation" not in row and is_saved(tmp_path / "run")


def test_a_hung_runner_is_named_and_a_stop_saves_the_learner(tmp_path):
    settings = ENDLESS | {"resources": {"gpu": "none", "env_runners": 1}}
    settings["env"] = {"source": case("teamwork.py:Stuck"), "args": {"flag": "flag"}}
    with training(tmp_path, settings) as child:
        (tmp_path / "flag").touch()
        pattern = r"waiting for runner 1; runner 1 is sampling .* in step\(\) at .*teamwork.py:\d+"
        assert any(re.search(pattern, line) for line in child.stdout)
        child.terminate()
        assert child.wait(60) == 143
        assert "is not ending" in child.stdout.read()
    assert is_saved(tmp_path / "run") and not processes_in(tmp_path)


@pytest.mark.parametrize("accident", ["renamed", "deleted"])
def test_a_run_whose_folder_goes_is_saved_in_a_place_that_is_named(tmp_path, accident):
    with training(tmp_path, ENDLESS) as child:
        wait_for_more(tmp_path / "run")
        if accident == "deleted":
            child.send_signal(signal.SIGSTOP)  # Or rm may find a new file in a folder it emptied.
            subprocess.run(["rm", "-rf", tmp_path / "run"], check=True)
            child.send_signal(signal.SIGCONT)
        else:
            (tmp_path / "run").rename(tmp_path / "new name")
        assert child.wait(60) == 1
        on_message = child.stderr.read()
    (run,) = (each for each in tmp_path.iterdir() if each.is_dir())
    assert run.name == {"renamed": "new name", "deleted": "run-rescued"}[accident]
    assert str(run) in on_message and "Traceback" not in on_message
    assert is_saved(run) and len(rows(run)) > 5
    assert len((run / "tune/trial_000/progress.csv").read_text().splitlines()) == 1 + len(rows(run))
    assert evaluate(run, episodes=1)["return_mean"] == 16
    assert harness("resume", run, "--set", "stop.iterations=5", env=ENV).returncode == 0
    assert summary(run)["status"] == "finished"


def test_a_users_own_ray_starts_after_a_run_and_is_met_before_out_is_used(tmp_path):
    path = write(tmp_path, ENDLESS | {"stop": {"iterations": 1}})
    program = f"""
import os, harness
before = dict(os.environ)
harness.train({str(path)!r}, out="first")
assert dict(os.environ) == before
import ray
from harness.cluster import local, ray_patches
# Stock Ray would query the cloud metadata addresses.
with ray_patches.starting_a_node(), ray_patches.loopback_only():
    os.environ.update(local.LOOPBACK)
    ray.init(num_cpus=1, include_dashboard=False)
assert ray.get(ray.remote(lambda: 3).remote()) == 3
try:
    harness.train({str(path)!r}, out="second")
except harness.HardwareError as error:
    print(error)
ray.shutdown()
"""
    env = ENV | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=env, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "Ray is already running" in result.stdout and not (tmp_path / "second").exists()
    plan = json.loads((tmp_path / "first/plan.json").read_text())["plan"]
    assert plan["trials"]["trial_000"]["learner_threads"] == 1
