import json
import os
import shutil

from harness.reporting.listing import find_runs
from harness.runs.directory import RunDirectory
from harness.runs.reader import StoredRun
from harness.runs.s3.mirror import S3Mirror
from tests.released.stored import STORED


def folder_with(path, *names):
    path.mkdir(parents=True)
    for name in names or ("experiment.yaml", "summary.json"):
        (path / name).touch()
    return path


def test_runs_are_found_at_any_depth_but_not_inside_runs_or_tools(tmp_path):
    folder_with(tmp_path / "project", "experiment.yaml")
    folder_with(tmp_path / "venv", "pyvenv.cfg")
    runs = [folder_with(tmp_path / name) for name in ("a", "b/c/d", "project/runs/e")]
    for name in ("a/history/1", ".trash/f", "venv/lib/g", "node_modules/h"):
        folder_with(tmp_path / name)
    assert find_runs(tmp_path) == runs
    assert find_runs(runs[0]) == runs[:1]
    assert find_runs(tmp_path / "missing") == []


def test_links_are_followed_and_each_run_is_found_once(tmp_path):
    top = tmp_path / "runs"
    run, elsewhere = folder_with(top / "m"), folder_with(tmp_path / "disk" / "n")
    folder_with(tmp_path / "beside")
    links = {"a": run, "z": run, "disk": elsewhere.parent, "loop": top, "up": "..", "self": "self"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    assert find_runs(top) == [top / "disk" / "n", run]


def test_unreadable_folder_is_reported_and_hides_no_other_run(tmp_path, monkeypatch):
    locked, run = folder_with(tmp_path / "a"), folder_with(tmp_path / "b")
    scandir, warnings = os.scandir, []

    def refusing(path):  # A folder's mode does not stop root.
        if path == str(locked):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert find_runs(tmp_path, warnings) == [run]
    assert warnings == [f"Cannot read {locked}: Permission denied."]


def test_run_that_says_running_is_so_only_while_its_lock_is_held(tmp_path):
    run = shutil.copytree(STORED / "format-3" / "torch" / "run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"status": "running"}))
    (run / ".lock").unlink(missing_ok=True)
    assert StoredRun.open(run).summary.status == "interrupted"
    with RunDirectory(run).held():
        assert StoredRun.open(run).summary.status == "running"
    assert StoredRun.open(run).summary.status == "interrupted"


def test_run_in_a_bucket_may_be_running_elsewhere(tmp_path, s3):
    run = shutil.copytree(STORED / "format-3" / "torch" / "run", tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"status": "running"}))
    S3Mirror(s3).mirror(run)
    assert StoredRun.open(s3).summary.status == "running"
