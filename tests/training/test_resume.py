"""Runs that are stopped, moved, damaged and continued."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from harness import ConfigError, check, evaluate, resume
from harness.checks import resume as resuming
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from harness.runs.reader import StoredRun
from tests.released.stored import STORED
from tests.support import FRAMEWORKS, ROOT, USERS_ENVIRONMENT, case, command, write
from tests.training.test_runs import SMALL, summary, training


def rows(run, trial="trial_000"):
    lines = (run / "tune" / trial / "result.json").read_text().splitlines()
    return [json.loads(line) for line in lines]


def stored(tmp_path, framework=FRAMEWORKS[0]):
    return shutil.copytree(STORED / "format-1" / framework, tmp_path / "moved é")


@pytest.mark.ray
def test_a_stored_run_of_format_1_is_scored_and_continued_on_fewer_cores(cli, tmp_path, framework):
    run = stored(tmp_path, framework)
    assert evaluate(run)["return_mean"] == 10
    settings = run / "experiment.yaml"
    settings.write_text(settings.read_text().replace("env_runners: 1", "env_runners: 2"))
    result = cli("resume", run, "--set", "stop.iterations=8", cores=1)
    assert result.returncode == 0, result.stderr
    assert "resources.env_runners is 2" in result.stdout and "planned afresh" in result.stdout

    assert [(row["iterations"], row["env_steps"]) for row in rows(run)] == [
        (n, 100 * n) for n in range(1, 9)
    ]
    assert rows(run)[6]["return_mean"] > 9 > rows(run)[0]["return_mean"]
    assert len((run / "tune/trial_000/progress.csv").read_text().splitlines()) == 1 + 8
    old, new = (checkpoint.read(run / f"tune/trial_000/checkpoint_00000{n}") for n in (1, 8))
    counts = [each.policies["a"]["normalizer"]["count"] for each in (old, new)]
    assert counts[0] > 600 and counts[1] > counts[0] + 200
    # Adam counts its steps: 20 an iteration.
    assert 160 in [a for a in new.policies["a"]["optimizer"].values() if not a.ndim]
    assert (
        yaml.safe_load((run / "history/1/experiment.yaml").read_text())["stop"]["iterations"] == 6
    )

    before = rows(run)
    assert resume(run).summary["status"] == "finished"
    assert rows(run) == before


CODE = {
    "mine.py": "from pathlib import Path\nfrom helper import Paid\n"
    "def make(data):\n    from bonus import BONUS\n"
    "    env = Paid(data=data)\n"
    "    env.wage += 1 + BONUS + int((Path(__file__).parent / 'tip.txt').read_text())\n"
    "    return env\n",
    "helper.py": "from tests.cases.teamwork import Paid\n",
    "bonus.py": "BONUS = 2",
    "tip.txt": "4",
}
RETURN = 16 * (8 + 1 + 2 + 4)
"""Of an episode of that code, with 8 in the file that its argument names."""


@pytest.fixture(scope="module")
def orphaned_run(tmp_path_factory):
    """A run whose code was edited as it started, and whose project was deleted afterwards."""
    folder = tmp_path_factory.mktemp("orphan")
    (home := folder / "home").mkdir()
    for name, text in (CODE | {"wage.txt": "8"}).items():
        (home / name).write_text(text)
    settings = SMALL | {"stop": {"iterations": 3}, "checkpoint": {"every": 2}}
    settings["env"] = {"source": "mine:make", "args": {"data": "wage.txt"}, "normalize": True}
    settings["training"] = SMALL["training"] | {"lr": [[0, 1e-3], [400, 0]]}
    settings["evaluation"] = {"every": 3, "episodes": 1}
    settings["resources"] = {"gpu": "none", "env_runners": 1}
    # The module is found in the working directory, and not beside the settings.
    with training(home, settings, until="Starting Ray", settings_folder=folder) as child:
        for name, text in CODE.items():
            (home / name).write_text(re.sub(r"\d", "1000", text))
        assert child.wait(300) == 0, child.stderr.read()
    run = (home / "run").rename(folder / "moved")
    shutil.rmtree(home)
    return run


@pytest.mark.ray
def test_edits_during_a_run_reach_no_trial_and_no_runner(orphaned_run):
    (trial,) = summary(orphaned_run)["trials"]
    assert trial["return_mean"] == trial["evaluation_return_mean"] == RETURN
    assert {name: (orphaned_run / "source" / name).read_text() for name in CODE} == CODE


@pytest.mark.ray
def test_the_table_has_a_column_for_the_evaluation(orphaned_run):
    with (orphaned_run / "tune/trial_000/progress.csv").open() as table:
        column = [row["evaluation/return_mean"] for row in csv.DictReader(table)]
    assert column == ["", "", str(float(RETURN))]


@pytest.mark.ray
def test_data_beside_the_code_travels_with_the_run(orphaned_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wage.txt").write_text("800")
    run = shutil.copytree(orphaned_run, tmp_path / "away")
    assert evaluate(run, episodes=1)["return_mean"] == RETURN
    assert resume(run).summary["status"] == "finished"


@pytest.mark.ray
def test_a_run_moves_with_no_edits_and_its_policies_seed_another(cli, orphaned_run, tmp_path):
    run = shutil.copytree(orphaned_run, tmp_path / "away")
    text = (run / "experiment.yaml").read_text()
    elsewhere = "gpu: required\n  gpus_per_trial: 0.5\n  address: far:6379"
    (run / "experiment.yaml").write_text(text.replace("gpu: none", elsewhere))
    (run / "tune/trial_000/checkpoint_000003/arrays.npz").write_bytes(b"PK")

    longer = ("resume", run, "--set", "stop.iterations=4", "--set", "resources.env_runners=0")
    result = cli(*longer, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "is damaged" in result.stdout and "goes on from iteration 2" in result.stdout
    assert [row["policies"]["shared"]["lr"] for row in rows(run)] == pytest.approx(
        [1e-3, 9e-4, 8e-4, 7e-4]
    )
    assert summary(run)["trials"][0]["return_mean"] == RETURN

    policies = {
        "a": {"agents": "a_*"},
        "b": {"agents": "b_*", "init_from": "away", "trainable": False},
    }
    child = {"env": {"source": case("tasks.py:Steady"), "normalize": True}, "policies": policies}
    child = SMALL | child | {"model": {"fcnet_hiddens": [7]}, "stop": {"iterations": 2}}
    result = cli("train", write(tmp_path, child), "--out", "child", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    theirs = checkpoint.read(run / summary(run)["trials"][0]["best_checkpoint"]).policies["shared"]
    shutil.rmtree(run)
    ours = checkpoint.read(tmp_path / "child/tune/trial_000/checkpoint_000002").policies["b"]
    for part in ("weights", "normalizer"):
        np.testing.assert_equal(ours[part], theirs[part])
    assert resume(tmp_path / "child").summary["status"] == "finished"


@pytest.mark.ray
def test_a_short_part_of_the_fault_script():
    ways = ["kill-group", "closed-terminal", "ctrl-c-twice"]
    line = [sys.executable, ROOT / "scripts/fault_check.py", str(len(ways)), "1", *ways]
    result = subprocess.run(line, capture_output=True, text=True, env=USERS_ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    assert f"{len(ways)} stops survived" in result.stdout


@pytest.mark.ray
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_a_full_disk_ends_the_run_with_its_results_intact(tmp_path):
    settings = SMALL | {"env": {"source": case("tasks.py:Steady")}, "stop": {"time": "5m"}}
    settings |= {"checkpoint": {"every": 1, "keep": 999}, "model": {"fcnet_hiddens": [64, 64]}}
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m none disk; "$@"; status=$?; cp -r disk/run .; exit $status'
    line = ["unshare", "--mount", "bash", "-c", script, "-"]
    line += command("train", write(tmp_path, settings), "--out", disk / "run")
    result = subprocess.run(
        line, capture_output=True, text=True, env=USERS_ENVIRONMENT, cwd=tmp_path
    )
    assert result.returncode == 1
    assert "No space left on device" in result.stderr and "Traceback" not in result.stderr
    assert "To continue: harness resume disk/run" in result.stderr
    valid, damaged = RunDirectory(tmp_path / "run").trial("trial_000").checkpoints()
    (trial,) = summary(tmp_path / "run")["trials"]
    assert (trial["status"], trial["checkpoint_iteration"], damaged) == ("failed", len(valid), {})
    assert len(valid) > 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.fcnet_hiddens=[3]", "model.fcnet_hiddens"),
        ("policies.b.model.use_lstm=false", "model.rnn"),
        ("algorithm=PPO", "algorithm"),
        ("env.normalize=false", "env.normalize"),
        ("seeds=[4]", "seeds"),
        ("policies.c.agents=c_*", "policies"),
    ],
)
def test_a_change_that_breaks_the_checkpoint_is_refused_by_name(tmp_path, change, named):
    run = stored(tmp_path)
    before = (run / "experiment.yaml").read_text()
    with pytest.raises(ConfigError, match=f"{named}.* cannot change in a resumed run"):
        resume(run, overrides=[change])
    assert (run / "experiment.yaml").read_text() == before


def test_other_changes_are_accepted(tmp_path):
    changes = ["training.lr=1e-3", "seeds=[0, 1]", "training.use_kl_loss=true", "stop.time=1h"]
    study, _ = resuming.study_of(StoredRun.open(stored(tmp_path)), changes)
    assert ([trial.seed for trial in study.trials], study.experiment.training.lr) == ([0, 1], 1e-3)


def test_two_processes_cannot_write_one_run(cli, tmp_path):
    run = stored(tmp_path)
    with RunDirectory(run).held():
        result = cli("resume", run)
    assert result.returncode == 2
    assert "Another process is training" in result.stderr
    result = cli("train", "--out", run)
    assert result.returncode == 2
    assert f"harness resume '{run}'" in result.stderr


def test_a_newer_format_and_a_missing_package_each_get_their_own_error(tmp_path):
    run = stored(tmp_path)
    text = (run / "experiment.yaml").read_text()
    (run / "experiment.yaml").write_text(text.replace("source/coin.py", "lab_simulator.envs"))
    with pytest.raises(ConfigError, match=r"no module lab_simulator.*--set env.source="):
        resume(run)
    (run / "summary.json").write_text(json.dumps(summary(run) | {"format": 99}))
    with pytest.raises(ConfigError, match="has format 99, from a newer harness"):
        resume(run)
    with pytest.raises(ConfigError, match=r"is no run.*such as .*moved é"):
        resume(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": {"fcnet_hiddens": [9]}}, r"model.fcnet_hiddens must be \[2\] to start from"),
        (
            {"env": {"source": "moved é/source/coin.py:Coin", "normalize": False}},
            "env.normalize must be true",
        ),
        ({"policies": "shared"}, "has no policy shared. It has: a, b"),
    ],
)
def test_init_from_names_what_does_not_fit(tmp_path, settings, expected):
    base = {
        "init_from": stored(tmp_path).name,
        "env": {"source": "moved é/source/coin.py:Coin", "normalize": True},
        "policies": {"a": {"agents": "a_*"}, "b": {"agents": "b_*"}},
        "resources": {"gpu": "none"},
    }
    # The LSTM's previous action comes along with the rest of its model.
    assert check(write(tmp_path, base))["policies"]["b"]["inputs"] == 3
    with pytest.raises(ConfigError, match=expected):
        check(write(tmp_path, base | settings))
