import csv
from types import SimpleNamespace

from harness.runs.directory import RunDirectory
from harness.runs.trial_directory import TrialDirectory
from harness.training.tune.loggers import Loggers
from harness.training.tune.progress_table import ProgressTable


def test_progress_csv_is_appended_to_although_tune_adds_to_a_result_later(tmp_path):
    run = RunDirectory.create("logged", tmp_path / "run")
    loggers = Loggers(SimpleNamespace(run=run))
    trial = SimpleNamespace(
        trial_id="0", config={"trial": {"id": "trial_000"}}, evaluated_params={}
    )
    loggers.on_trial_start(0, [], trial)
    folder, files = run.trial("trial_000"), []
    for iteration in (1, 2, 3):
        result = {"iterations": iteration, "training_iteration": iteration}
        folder.append(result)
        loggers.on_trial_result(0, [], trial, result)
        result["experiment_tag"] = "0"
        loggers.on_step_end(0, [])
        files.append((folder.path / "progress.csv").open())
    loggers.on_trial_complete(0, [], trial)
    for file in files:  # A file that had been replaced would lack the later rows.
        with file:
            assert [row["iterations"] for row in csv.DictReader(file)] == ["1", "2", "3"]


def test_ever_new_columns_rewrite_progress_csv_seldom_and_are_all_there_in_the_end(
    tmp_path, monkeypatch
):
    rows, read, folder = [], [], TrialDirectory(tmp_path)
    monkeypatch.setattr(TrialDirectory, "rows", lambda _: read.append(len(rows)) or rows)
    table = ProgressTable(folder)
    for iteration in range(400):
        rows.append({"info": {f"map_{iteration}": iteration}})
        table.add(rows[-1])
    table.complete()
    with (tmp_path / "progress.csv").open() as file:
        cells = [row[f"info/map_{n}"] for n, row in enumerate(csv.DictReader(file))]
    assert cells == list(map(str, range(400))) and sum(read) < 10 * 400
