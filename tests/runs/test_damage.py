"""Stored runs whose files were cut short, edited or removed."""

import csv
import json
import shutil
from functools import partial

import pytest

from harness import ConfigError, evaluate, report, resume
from harness.runs.reader import StoredRun
from harness.runs.trial_directory import TrialDirectory
from harness.training.tune.progress_table import ProgressTable
from tests.training.test_resume import stored


def contents(run):
    return {each: each.read_bytes() for each in run.rglob("*.*") if each.is_file()} | {
        run / ".lock": b""
    }


@pytest.mark.parametrize("damage", ["cut", "empty", "zeros", "deleted"])
def test_a_lost_summary_is_rebuilt_from_the_trial_folders(tmp_path, damage):
    run = stored(tmp_path)
    before, file = StoredRun.open(run).summary, run / "summary.json"
    broken = {"cut": file.read_bytes()[:200], "empty": b"", "zeros": bytes(500)}.get(damage)
    file.unlink() if broken is None else file.write_bytes(broken)
    (old,), (new,) = before.trials, StoredRun.open(run).summary.trials
    keys = ["id", "seed", "status", "iterations", "env_steps", "policy_returns", "checkpoint"]
    assert [getattr(new, key) for key in keys] == [getattr(old, key) for key in keys]
    assert "It is rebuilt from the trial folders" in evaluate(run, episodes=1)["warnings"][0]
    assert resume(run).summary["status"] == json.loads(file.read_text())["status"] == "finished"
    assert [each.read_bytes() for each in run.glob("damaged_*")] == [broken] * (broken is not None)


@pytest.mark.parametrize("command", [resume, evaluate, report])
@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("summary.json", '"seed": 0', '"seed": 7', "summary.json: trials.0.seed is 7"),
        (
            "summary.json",
            '"id": "trial_000"',
            '"id": "best"',
            "summary.json: trials.0.id is 'best'",
        ),
        ("summary.json", '"iterations": 6', '"iterations": "six"', "json: trials.0.iterations is"),
        ("summary.json", '"params": {}', '"params": {"lr": 1}', "json: trials.0.params is"),
        ("summary.json", '"format": 1', '"format": "one"', "summary.json: format is 'one'"),
        ("summary.json", '"status": "finished"', '"status": "done"', "summary.json: status is"),
        ("summary.json", '"sampler"', '"sample"', "summary.json: trials.0.sampler is missing"),
        ("experiment.yaml", "seeds:\n- 0", "seeds:\n- 3", "seeds of experiment.yaml give"),
        ("experiment.yaml", "seeds:\n- 0", "seeds: many", r"experiment.yaml:\d+: seeds is 'many'"),
    ],
)
def test_a_bad_edit_is_reported_with_its_file_and_key(tmp_path, command, name, old, new, expected):
    file = stored(tmp_path) / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=expected):
        command(file.parent)


@pytest.mark.parametrize("command", [report, partial(resume, overrides=["stop.iterations=9"])])
def test_an_edited_result_is_named(tmp_path, command):
    file = stored(tmp_path) / "tune/trial_000/result.json"
    file.write_text(file.read_text().replace('"env_steps": 200', '"env_steps": "200"'))
    with pytest.raises(ConfigError, match=r"result.json, iteration 2: env_steps is '200'"):
        command(file.parents[2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_summary_that_notepad_saved_is_read(tmp_path, encoding):
    file = stored(tmp_path) / "summary.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert not StoredRun.open(file.parent).is_rebuilt


@pytest.mark.parametrize("loss", ["checkpoints", "checkpoints and summary", "arrays", "trial"])
def test_a_trial_with_no_checkpoint_left_is_not_started_over(tmp_path, loss):
    run = stored(tmp_path)
    (folder,) = run.glob("tune/trial_000/checkpoint_*")
    if loss == "arrays":
        (folder / "arrays.npz").unlink()
    else:
        shutil.rmtree(folder.parent if loss == "trial" else folder)
    if "summary" in loss:
        (run / "summary.json").unlink()
    before = contents(run)
    with pytest.raises(ConfigError, match=r"trained for 6 iterations.*no whole checkpoint"):
        resume(run, overrides=["stop.iterations=9"])
    assert contents(run) == before


def test_the_table_has_a_column_for_every_metric_and_no_formula(tmp_path):
    folder = TrialDirectory(tmp_path / "trial")
    table = ProgressTable(folder)
    results = [{}, {"evaluation": {"score": -2}}, {"fault": "=1+1\nsecond"}, {"config": {"a": 1}}]
    for iteration, result in enumerate(results, 1):
        folder.append(result := {"iterations": iteration} | result)
        table.add(result)
    with (folder.path / "progress.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["iterations", "evaluation/score", "fault"],
            ["1", "", ""],
            ["2", "-2", ""],
            ["3", "", "'=1+1\nsecond"],
            ["4", "", ""],
        ]
