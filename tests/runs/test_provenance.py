import json
import os
import platform
import shutil
import sys
from datetime import UTC, datetime
from importlib import metadata

import pytest

from harness.checks.resume import study_of
from harness.runs import provenance
from harness.runs.directory import RunDirectory
from harness.runs.reader import StoredRun
from harness.runs.s3.mirror import S3Mirror
from tests.runs.repositories import commit, git, make_project, start
from tests.support import CASES, FRAMEWORKS, write

NO_FILE = "The experiment uses no file of yours, or only a run's copies."


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "my project é")


def recorded(project, name="run"):
    run = project / "runs" / name
    assert start(project / "experiment.yaml", run) == []
    (entry,) = provenance.read(run)
    return run, entry


def stored_bytes(run):
    return b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())


def resume(run, *overrides):
    study, _ = study_of(StoredRun.open(run), overrides)
    return provenance.record(RunDirectory(run), study, is_resumed=True)


def test_a_clean_project_is_recorded_with_every_package(project):
    head = commit(project)
    (project / "untracked.txt").touch()
    run, entry = recorded(project)
    expected = {"commit": head, "branch": "main", "remote": None, "dirty": False}
    assert entry["git"].items() >= (expected | {"root": str(project)}).items()
    assert (entry["python"], entry["cwd"]) == (platform.python_version(), os.getcwd())
    assert entry["packages"]["hypothesis"] == metadata.version("hypothesis")
    assert (datetime.now(UTC) - datetime.fromisoformat(entry["time"])).total_seconds() < 600
    assert json.loads((run / "provenance.json").read_text()) == {"starts": [entry]}


def test_a_dirty_tree_is_noted_and_only_the_code_that_ran_is_stored(project):
    (project / "diary.md").touch()
    commit(project)
    (project / "diary.md").write_text("not stored")
    (project / "world.py").write_text("World = 2")
    index = (project / ".git" / "index").read_bytes()
    run, entry = recorded(project)
    assert (project / ".git" / "index").read_bytes() == index
    assert entry["git"]["dirty"]
    assert b"not stored" not in stored_bytes(run)
    assert (run / "source/world.py").read_text() == "World = 2"


@pytest.mark.parametrize(
    "remote",
    ["https://me:S3CRET@host/a.git", "https://S3CRET@host/a.git", "https://host/a.git?t=S3CRET"],
)
def test_no_secret_is_stored(project, monkeypatch, remote):
    commit(project)
    git(project, "remote", "add", "origin", remote)
    monkeypatch.setattr(sys, "orig_argv", ["python", "go.py", "--token", "S3CRET-option"])
    run, entry = recorded(project)
    assert b"S3CRET" not in stored_bytes(run)
    assert entry["command"] == ["python", "go.py", "--token", "***"]
    assert entry["git"]["remote"] == "https://host/a.git"


def test_a_repository_with_no_commit_and_a_detached_head(project):
    git(project, "add", "world.py")
    _, entry = recorded(project)
    expected = {"commit": None, "branch": "main", "dirty": True}
    assert entry["git"].items() >= expected.items()
    git(project, "checkout", head := commit(project))
    assert recorded(project, "second")[1]["git"].items() >= {"commit": head, "branch": None}.items()


def test_the_configs_repository_comes_before_the_environments(project, tmp_path):
    head, configs = commit(project), tmp_path / "configs"
    configs.mkdir()
    write(configs, {"env": {"source": f"{project}/world.py:World"}})
    assert recorded(configs)[1]["git"]["commit"] == head
    git(configs, "init")
    assert recorded(configs, "second")[1]["git"]["root"] == str(configs)


def test_without_a_repository_the_reason_is_recorded(project, tmp_path):
    shutil.rmtree(project / ".git")
    assert recorded(project)[1]["no_git_reason"] == f"{project} is not in a git repository."
    assert start(None, tmp_path / "quick") == []
    (entry,) = provenance.read(tmp_path / "quick")
    assert (entry["git"], entry["no_git_reason"]) == (None, NO_FILE)


@pytest.mark.parametrize("reason", ["No such file", "dubious ownership", "timed out"])
def test_a_git_that_fails_gives_a_warning_and_the_rest_is_recorded(project, monkeypatch, reason):
    commit(project)
    if reason == "No such file":
        monkeypatch.setenv("PATH", str(project))
    elif reason == "timed out":
        monkeypatch.setattr(provenance, "TIMEOUT_SECONDS", 0)
    else:
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (warning,) = start(project / "experiment.yaml", project / "run")
    (entry,) = provenance.read(project / "run")
    assert entry["git"] is None
    assert reason in entry["no_git_reason"]
    assert entry["no_git_reason"] in warning
    assert "ray" in entry["packages"]


def test_a_resume_records_the_repository_only_if_it_takes_code_from_there(project):
    first = commit(project)
    run, _ = recorded(project)
    (project / "world.py").write_text("World = 2\n")
    second = commit(project)
    assert resume(run) + resume(run, f"env.source={project}/world.py:World") == []
    starts = provenance.read(run)
    assert [each["git"] and each["git"]["commit"] for each in starts] == [first, None, second]
    assert [each["resumed"] for each in starts] == [False, True, True]
    assert starts[1]["no_git_reason"] == NO_FILE


@pytest.mark.parametrize("content", ['{"starts": [', '{"starts": [{"time": 1}]}', "[]"])
def test_a_damaged_record_is_set_aside(project, content):
    run, _ = recorded(project)
    (run / "provenance.json").write_text(content)
    assert provenance.read(run) == []
    assert "is damaged" in resume(run)[0]
    assert (run / "damaged_1_provenance.json").read_text() == content
    assert len(provenance.read(run)) == 1


def test_a_record_that_cannot_be_written_is_only_a_warning(project):
    run, _ = recorded(project)
    (run / "provenance.json").unlink()
    (run / "provenance.json").mkdir()
    assert "is not recorded" in resume(run)[0]


@pytest.mark.ray
def test_a_real_run_and_its_resume_are_recorded_in_the_bucket(cli, project, tmp_path, s3):
    shutil.copy(CASES / "tasks.py", project)
    settings = {
        "framework": FRAMEWORKS[0],
        "env": {"source": "tasks.py:Steady"},
        "training": {"train_batch_size": 40, "minibatch_size": 40, "num_epochs": 1},
        "resources": {"gpu": "none", "env_runners": 0},
        "stop": {"iterations": 1},
    }
    write(project, settings)
    head = commit(project)
    (project / "world.py").write_text("SPEED = 2\n")
    for arguments in (("train", "experiment.yaml", "--out", s3), ("resume", s3)):
        result = cli(*arguments, cwd=project)
        assert result.returncode == 0, result.stderr
    run = S3Mirror(s3).fetch(tmp_path / "fetched")
    first, second = provenance.read(run)
    assert first["command"][-4:] == ["train", "experiment.yaml", "--out", s3]
    assert (first["cwd"], first["git"]["commit"]) == (str(project), head)
    assert first["git"]["dirty"]
    assert (first["resumed"], second["resumed"], second["git"]) == (False, True, None)
