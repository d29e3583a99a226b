"""Whole runs, through the command."""

import csv
import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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

NO_PLAY = {"report": {"play": False}, "evaluation": {"final_episodes": 0}}
SMALL = NO_PLAY | {
    "model": {"fcnet_hiddens": [4]},
    "training": {"train_batch_size": 40, "num_epochs": 1},
    "resources": {"gpu": "none"},
}
ENV = USERS_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}


@contextmanager
def training(folder, settings, until="iteration 1,", program=None, settings_folder=None):
    """Start a run in `folder`, and yield its process once it has printed `until`."""
    line = ["env", "--default-signal=HUP"]  # The tests may themselves run under nohup.
    line += program or command()
    line += ["train", write(settings_folder or folder, settings), "--out", "run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(
        line, text=True, env=ENV, cwd=folder, start_new_session=True, **pipes
    ) as child:
        try:
            assert any(until in each for each in child.stdout), child.stderr.read()
            yield child
        finally:
            child.kill()


def summary(run):
    return json.loads((run / "summary.json").read_text())


def processes_in(folder):
    found = subprocess.run(
        ["find", "/proc", "-maxdepth", "2", "-name", "cwd", "-lname", folder], capture_output=True
    )
    return found.stdout.split()


def test_a_sweep_leaves_a_complete_run_directory_and_a_quiet_terminal(tmp_path, framework):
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
    assert (found["format"], found["status"], found["framework"]) == (7, "finished", framework)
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
    assert "The learner ran on the CPU, and the cores were " in found["trials"][0]["verdict"]
    assert "training.gamma=0.9" in (run / "report.html").read_text()
    assert not processes_in(tmp_path)


class RefusesEveryKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"errors": [{"message": "user is not logged in"}]}).encode()
        self.send_response(401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_trial_whose_process_dies_goes_on_and_a_refused_wandb_key_stops_nothing(cli, tmp_path):
    home, run = tmp_path, tmp_path / "run"
    (tickets := home / "tickets").mkdir()
    (tickets / "one").touch()
    args = {"folder": str(tickets), "fault": "exit", "after": 130}
    settings = SMALL | {"env": {"source": case("teamwork.py:Flaky"), "args": args}}
    settings |= {"stop": {"iterations": 4}, "checkpoint": {"every": 2}, "tracking": {"wandb": True}}
    settings["resources"] = {"gpu": "none", "env_runners": 0, "envs_per_runner": 1}
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusesEveryKey) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "HOME": str(home)}
        env |= {"WANDB_API_KEY": "a" * 40, "WANDB_MODE": "online"}
        result = cli("train", write(home, settings), "--out", run, env=env)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    output = result.stdout
    assert "trial_000 goes on from iteration 3" in output
    assert summary(run)["trials"][0]["faults"] == 1
    with (run / "tune/trial_000/progress.csv").open() as table:
        assert [row["env_steps"] for row in csv.DictReader(table)] == ["40", "80", "120", "160"]
    (warning,) = (line for line in output.splitlines() if "tracking.wandb failed" in line)
    assert "not logged in" in warning and summary(run)["status"] == "finished"


def test_failed_trials_show_their_causes_and_spare_the_others(cli, tmp_path):
    settings = SMALL | {
        "algorithm": "APPO",
        "env": {"source": case("tasks.py:Faulty"), "args": {"fault": "none"}},
        "search": {"space": {"env.args.fault": {"grid": ["raise", "exit", "nothing"]}}},
        "resources": {"gpu": "none", "env_runners": 1},
        "stop": {"iterations": 3},
        "recovery": {"restarts": 0},
    }
    result = cli("train", write(tmp_path, settings), "--out", tmp_path / "run")
    assert result.returncode == 1
    found = summary(tmp_path / "run")
    assert found["status"] == "failed"
    assert [trial["status"] for trial in found["trials"]] == ["failed", "failed", "finished"]
    raised, died = (trial["error"] for trial in found["trials"][:2])
    assert raised.count("File ") == raised.count("tasks.py") == 1
    assert raised.endswith("LookupError: the antenna fell off")
    assert "runner's process died" in died
    assert raised in result.stderr
    assert "site-packages" not in raised + died
