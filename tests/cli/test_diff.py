import json
import shutil

import pytest

from tests.released.stored import STORED
from tests.runs.repositories import commit, make_project, start


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_project(tmp_path / "project")


def compared(cli, *runs):
    result = cli("diff", *runs, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def pairs(differences):
    return {each["name"]: (each["a"], each["b"]) for each in differences}


def test_settings_commits_code_and_versions_that_differ_are_shown(project, tmp_path, cli):
    first = commit(project)
    start(project / "experiment.yaml", tmp_path / "a", "training.lr=0.1")
    (project / "world.py").write_text("SPEED = 2  # \x1b[2J[red]\nWorld = None\n")
    second = commit(project)
    start(project / "experiment.yaml", tmp_path / "b", "training.lr=0.2", "resources.env_runners=1")
    record = json.loads((tmp_path / "a/provenance.json").read_text())
    now = record["starts"][0]["packages"]["numpy"]
    record["starts"][0]["packages"] |= {"numpy": "1.0", "Old_Tool": "2"}
    (tmp_path / "a/provenance.json").write_text(json.dumps(record))

    found = compared(cli, "a", "b")
    assert pairs(found["settings"]) == {
        "training.lr": (0.1, 0.2),
        "resources.env_runners": (None, 1),
    }
    assert pairs(found["git"]) == {"commit": (first, second)}
    assert pairs(found["versions"]) == {"numpy": ("1.0", now), "old-tool": ("2", None)}
    assert ([file["path"] for file in found["files"]], found["warnings"]) == (["world.py"], [])
    text = cli("diff", "a", "b").stdout
    assert ["training.lr", "0.1", "0.2"] in map(str.split, text.splitlines())
    assert "+++ b/world.py\n@@ -1,2 +1,2 @@\n-SPEED = 1\n+SPEED = 2  # [2J[red]\n" in text


def test_a_run_does_not_differ_from_its_copy(project, tmp_path, cli):
    commit(project)
    start(project / "experiment.yaml", tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/source/linked.yaml").symlink_to(project / "experiment.yaml")
    found = compared(cli, "a", "b")
    assert [found[key] for key in ("settings", "git", "versions", "files")] == [[]] * 4


def test_a_dirty_tree_data_and_initial_weights_count(project, tmp_path, cli):
    (project / "notes.txt").write_text("a")
    commit(project)
    for name in "ab":
        (project / "notes.txt").write_text(name)
        start(project / "experiment.yaml", tmp_path / name)
        (tmp_path / name / "source/map.npy").write_text(f"\0{name}")
        (tmp_path / name / "initial").mkdir()
        (tmp_path / name / "initial/arrays.npz").write_text(name)
    (tmp_path / "b/source/__init__.py").touch()
    text = cli("diff", "a", "b").stdout
    assert "dirty" in text
    assert "init_from (SHA-256)" in text
    assert "__init__.py is only in b.\nmap.npy differs, and is binary" in text


def test_an_older_run_is_compared_by_the_versions_in_its_plan(project, tmp_path, cli):
    start(project / "experiment.yaml", tmp_path / "new")
    old = shutil.copytree(STORED / "format-1/torch", tmp_path / "old")
    (old / "plan.json").write_text('{"versions": {"ray": "2.0"}}')
    found = compared(cli, "old", "new")
    assert (found["git"], list(pairs(found["versions"]))) == (None, ["ray"])
    assert found["warnings"][0].startswith("old has no provenance.json")


@pytest.mark.parametrize("folder", ["format-1/{}", "format-2/{}/run", "format-3/{}/run"])
def test_stored_runs_say_what_they_did_not_record(cli, folder):
    runs = [STORED / folder.format(name) for name in ("torch", "tensorflow")]
    assert pairs(compared(cli, *runs)["settings"])["framework"] == ("torch", "tensorflow")
    result = cli("diff", *runs)
    assert "Git: not recorded" in result.stdout
    assert result.stderr.count("has no provenance.json") == 2


def test_a_folder_that_is_no_run_is_an_error(tmp_path, cli):
    result = cli("diff", STORED / "format-1/torch", tmp_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (2, False)
    assert "is no run" in result.stderr
