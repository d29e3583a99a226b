"""Whole runs, through the command."""

import csv
import json
import shutil
import signal
import subprocess
import time

import pytest
import yaml

from harness import config
from harness.runs import checkpoint
from tests.support import (
    CASES,
    ROOT,
    USERS_ENVIRONMENT,
    awkward_python,
    case,
    command,
    harness,
    write,
)

pytestmark = pytest.mark.ray

SMALL = {
    "model": {"fcnet_hiddens": [4]},
    "training": {"train_batch_size": 40, "num_epochs": 1},
    "resources": {"gpu": "none"},
}


def summary(run):
    return json.loads((run / "summary.json").read_text())


def processes_in(folder):
    found = subprocess.run(
        ["find", "/proc", "-maxdepth", "2", "-name", "cwd", "-lname", folder], capture_output=True
    )
    return found.stdout.split()


def test_a_sweep_leaves_a_whole_run_directory_and_a_quiet_terminal(tmp_path, framework):
    project = tmp_path / "my project é"
    project.mkdir()
    shutil.copy(CASES / "tasks.py", project)
    (project / "mine.py").write_text("from tasks import Steady as Mine\nprint('noise')\n")
    settings = SMALL | {
        "name": "[bold]a/b",
        "framework": framework,
        "env": {"source": "mine.py:Mine"},
        "search": {"space": {"training.gamma": {"grid": [0.5, 0.9]}}},
        "stop": {"env_steps": 190},
        "checkpoint": {"every": 2, "keep": 2},
        "evaluation": {"every": 5, "episodes": 2},
    }
    arguments = ("train", write(project, settings), "--set", "seeds=[7]")
    result = harness(*arguments, cwd=tmp_path, python=awkward_python(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    (run,) = (tmp_path / "runs").iterdir()
    assert run.name.startswith("bold-a-b-20")

    found = summary(run)
    assert (found["format"], found["status"], found["framework"]) == (1, "finished", framework)
    assert [trial["params"] for trial in found["trials"]] == [
        {"training.gamma": g} for g in (0.5, 0.9)
    ]
    for trial in found["trials"]:
        assert (
            trial.items()
            >= {
                "seed": 7,
                "status": "finished",
                "iterations": 5,
                "env_steps": 200,
                "agent_steps": 800,
                "return_mean": 16,
                "evaluation_return_mean": 16,
                "learner_device": "cpu",
                "sampler": "columnar",
                "checkpoint_iteration": 5,
            }.items()
        )
        folder = run / "tune" / trial["id"]
        assert [
            checkpoint.read(each).iteration for each in sorted(folder.glob("checkpoint_*"))
        ] == [4, 5]
        assert checkpoint.read(run / trial["checkpoint"]).iteration == 5
        assert b"return_mean" in next(folder.glob("events.out.tfevents.*")).read_bytes()

    assert json.loads((run / "plan.json").read_text())["versions"]["ray"].startswith("2.61")
    assert (
        yaml.safe_load((run / "experiment.yaml").read_text())["env"]["source"]
        == "source/mine.py:Mine"
    )
    assert sorted(file.name for file in (run / "source").iterdir()) == ["mine.py", "tasks.py"]
    assert len(config.load(run / "experiment.yaml").trials) == 2

    assert "[bold]a/b: PPO" in result.stdout
    assert "trial_001: iteration 1, 40 steps, return 16" in result.stdout
    assert result.stdout.endswith(f"Run finished: {run}\n")
    assert "noise" in (run / "logs/harness.log").read_text()
    assert not any(word in result.stdout for word in ("noise", "\x1b", "INFO", "WARNING"))
    assert (run / "logs/ray/raylet.out").exists()
    assert "The learner ran on the CPU: " in found["trials"][0]["verdict"]
    assert "training.gamma=0.9" in (run / "report.html").read_text()
    assert not processes_in(tmp_path)


def test_a_trial_whose_process_dies_goes_on_from_its_checkpoint(tmp_path):
    (tickets := tmp_path / "tickets").mkdir()
    (tickets / "one").touch()
    args = {"folder": str(tickets), "fault": "exit", "after": 130}
    settings = SMALL | {"env": {"source": case("teamwork.py:Flaky"), "args": args}}
    settings |= {"stop": {"iterations": 4}, "checkpoint": {"every": 2}}
    run = tmp_path / "run"
    result = harness("train", write(tmp_path, settings), "--out", run, cwd=ROOT, cores=1)
    assert result.returncode == 0, result.stderr
    assert "trial_000 goes on from iteration 2" in result.stdout
    assert summary(run)["trials"][0]["faults"] == 1
    with (run / "tune/trial_000/progress.csv").open() as table:
        assert [row["env_steps"] for row in csv.DictReader(table)] == ["40", "80", "120", "160"]


def test_failed_trials_show_their_causes_and_spare_the_others(tmp_path):
    settings = SMALL | {
        "algorithm": "APPO",
        "env": {"source": case("tasks.py:Faulty"), "args": {"fault": "none"}},
        "search": {"space": {"env.args.fault": {"grid": ["raise", "exit", "nothing"]}}},
        "resources": {"gpu": "none", "env_runners": 1},
        "stop": {"iterations": 3},
        "recovery": {"restarts": 0},
    }
    result = harness("train", write(tmp_path, settings), "--out", tmp_path / "run")
    assert result.returncode == 1
    found = summary(tmp_path / "run")
    assert found["status"] == "failed"
    assert [trial["status"] for trial in found["trials"]] == ["failed", "failed", "finished"]
    raised, died = (trial["error"] for trial in found["trials"][:2])
    assert raised.count("File ") == raised.count("tasks.py") == 1
    assert raised.endswith("LookupError: the antenna fell off")
    assert "runner's process died" in died
    assert raised in result.stderr
    assert "site-packages" not in result.stderr


def test_a_signal_ends_the_run_with_a_checkpoint(tmp_path):
    settings = SMALL | {"env": {"source": case("tasks.py:Steady")}, "seeds": [0, 1, 2]}
    settings |= {"stop": {"time": "1h"}, "checkpoint": {"every": 10**6}}
    settings["resources"] = {"gpu": "none", "env_runners": 1}
    run = tmp_path / "run"
    arguments = command("train", write(tmp_path, settings), "--out", run)
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=USERS_ENVIRONMENT,
        cwd=tmp_path,
    ) as child:
        try:
            assert any("iteration 1," in line for line in child.stdout)
            time.sleep(0.5)
            assert summary(run)["status"] == "running"
        finally:
            child.send_signal(signal.SIGTERM)
        assert child.wait(120) == 143
        assert child.stderr.read().endswith("To continue: harness resume run\n")
    found = summary(run)
    assert {each["status"] for each in [found, *found["trials"]]} == {"interrupted"}
    first, *_, last = found["trials"]
    assert first["checkpoint_iteration"] == first["iterations"] > 0
    assert last["seed"] == 2
    assert not processes_in(tmp_path)

    changes = ("--set", "stop.iterations=2", "--set", "resources.env_runners=0")
    assert harness("resume", run, *changes).returncode == 0
    again = summary(run)["trials"]
    assert {trial["status"] for trial in again} == {"finished"}
    assert (again[0]["iterations"], again[2]["iterations"]) == (max(2, first["iterations"]), 2)
