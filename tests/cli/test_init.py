"""`harness init`, and the project that it writes."""

import errno
import json
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from jsonschema import Draft202012Validator

from harness import config, usercode
from harness.starter.rendezvous import Rendezvous

FILES = ["experiment.schema.json", "experiment.yaml", "rendezvous.py"]
COMPOSE = "docker compose run --rm train"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HARNESS_COMMAND", raising=False)
    yield
    usercode.forget_all_but(())


def names_in(folder):
    return sorted(each.name for each in Path(folder).iterdir())


def test_it_writes_an_experiment_with_its_schema_beside_other_files(cli):
    Path("notes.txt").write_text("mine")
    assert cli("init").returncode == 0
    assert names_in(".") == sorted([*FILES, "notes.txt"])
    text = Path("experiment.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=experiment.schema.json\n")
    validator = Draft202012Validator(json.loads(Path("experiment.schema.json").read_text()))
    assert validator.is_valid(yaml.safe_load(text)) and not validator.is_valid({"envv": {}})
    assert runpy.run_path("rendezvous.py")["Rendezvous"]().ids == ["robot_0", "robot_1", "robot_2"]


@pytest.mark.parametrize(
    ("command", "arguments", "folder"),
    [("harness", ["it's new/a"], "it's new/a"), (COMPOSE, [], "user")],
)
def test_the_next_command_can_be_typed_as_printed(cli, monkeypatch, command, arguments, folder):
    monkeypatch.setenv("HARNESS_COMMAND", command)
    Path("runs/first").mkdir(parents=True)
    result = cli("init", *arguments)
    assert (names_in(folder), result.stderr) == (FILES, "")
    train = [*command.split(), "train", f"{folder}/experiment.yaml", "--out", "runs/first-2"]
    assert shlex.split(result.stdout.splitlines()[-2]) == train
    assert config.load(train[-3]).experiment.name == "rendezvous"


def test_in_compose_a_folder_that_is_not_mounted_gets_a_warning(cli, monkeypatch):
    monkeypatch.setenv("HARNESS_COMMAND", COMPOSE)
    monkeypatch.setattr("os.path.ismount", lambda path: path == Path("/"))
    assert "elsewhere is inside the container" in cli("init", "elsewhere").stderr


@pytest.mark.parametrize("name", FILES)
def test_one_file_in_the_way_stops_all_writing(cli, name):
    Path(name).write_text("mine")
    result = cli("init")
    assert result.returncode == 2 and f"it would overwrite {name}" in result.stderr
    assert (names_in("."), Path(name).read_text()) == ([name], "mine")


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_file_is_no_folder(cli, folder):
    Path("file").touch()
    result = cli("init", folder)
    assert result.returncode == 2 and result.stderr.startswith("file is not a folder.")


def test_a_failed_write_leaves_no_file(cli, monkeypatch):
    real_open = Path.open

    def refusing_the_last(path, mode="r", *arguments, **keywords):
        if mode == "xb" and len(names_in(".")) == len(FILES) - 1:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", refusing_the_last)
    result = cli("init")
    assert (result.returncode, names_in(".")) == (2, [])
    assert f"Cannot write to {Path.cwd()}: Permission denied." in result.stderr


def test_success_is_reported_only_on_the_last_step():
    env = Rendezvous(robots=2, size=4, max_steps=2)
    for second_move, success in ((3, True), (0, False)):  # Left, or stay.
        env.reset(seed=0)
        env.positions = np.array([(0, 0), (0, 3)])
        observations, rewards, _, _, infos = env.step({"robot_0": 4, "robot_1": 3})
        assert (observations["robot_0"].tolist(), rewards["robot_0"], infos) == ([0, 1], -0.25, {})
        _, _, terminated, truncated, infos = env.step({"robot_0": 0, "robot_1": second_move})
        assert (terminated["__all__"], truncated["__all__"]) == (False, True)
        assert infos["robot_1"] == {"success": success}
        colors = np.unique(env.render().reshape(-1, 3), axis=0)
        assert len(colors) == 4  # The floor, its lines and both robots.


def test_the_project_is_ready_to_train(cli):
    """scripts/install-check trains it to its success rate."""
    cli("init", "project")
    description = json.loads(cli("check", "project/experiment.yaml", "--json").stdout)
    assert description["ok"] and description["notes"] == []
