"""Scores are compared only with scores of the same task."""

import shutil

import pytest

from harness import evaluate, report
from harness.checks import resume as resuming
from harness.runs.reader import StoredRun
from harness.runs.s3.mirror import S3Mirror
from harness.runs.trial_directory import Change, TrialDirectory, best_of
from tests.runs.test_trial_directory import iterations, snapshot
from tests.support import write
from tests.training.test_resume import rows, stored
from tests.training.test_runs import summary
from tests.training.test_sweeps import PAID


@pytest.mark.ray
def test_a_resume_from_a_bucket_with_another_task_resets_returns_best_and_kl_weight(
    cli, tmp_path, s3
):
    settings = PAID | {"preset": "rllib", "stop": {"return": 100, "iterations": 3}}
    file = write(tmp_path, settings | {"checkpoint": {"every": 1, "keep": 1}})
    result = cli("train", file, "--set", "env.args.wage=10", "--out", s3, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path / "runs")
    changes = ("--set", "env.args.wage=1", "--set", "training.kl_coeff=0.7")
    result = cli("resume", s3, *changes, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    run = S3Mirror(s3).fetch(tmp_path / "copy")
    assert sorted(each.name[-1] for each in run.glob("tune/*/checkpoint_*")) == ["1", "2", "3"]
    assert (run / "report.html").exists()
    assert "The task changes with env.args.wage" in result.stdout
    assert [row["return_mean"] for row in rows(run)] == [160, 16, 16]
    assert [row["policies"]["shared"]["kl_coeff"] for row in rows(run)] == [0.2, 0.7, 0.35]
    (trial,) = summary(run)["trials"]
    assert (trial["task"], trial["best_checkpoint"][-1]) == (1, "3")
    assert evaluate(s3, episodes=1)["iteration"] == 3
    assert "before a resume changed" in evaluate(run, episodes=1, iteration=1)["warnings"][0]
    report(run)
    assert "Task changed" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "task", "kl_coeffs"),
    [
        (["stop.iterations=9", "training.lr=1e-3"], [], []),
        (["env.args.odds=2"], ["env.args.odds"], []),
        (["policies.b.trainable=false"], ["policies.b.trainable"], []),
        (["env.source=same.py:Coin"], [], []),
        (["env.source=other.py:Coin"], ["env.source"], []),
        (["training.use_kl_loss=true", "policies.b.training.kl_coeff=3"], [], ["b"]),
        (["training.use_kl_loss=true", "training.kl_coeff=1.0"], [], ["a", "b"]),
    ],
)
def test_which_overrides_change_the_task_or_reset_a_kl_weight(
    tmp_path, monkeypatch, overrides, task, kl_coeffs
):
    run = StoredRun.open(stored(tmp_path))
    monkeypatch.chdir(tmp_path)
    code = (run.path / "source/coin.py").read_text()
    (tmp_path / "same.py").write_text(code, newline="\r\n")
    (tmp_path / "other.py").write_text(f"{code}ODDS = 2\n")
    study, _ = resuming.study_of(run, overrides)
    assert resuming.revision_of(run, study) == resuming.Revision(task, kl_coeffs)


@pytest.mark.parametrize(
    ("name", "changed"), [("helper.py", "env.source"), ("odds.txt", "odds.txt")]
)
def test_what_the_environment_imports_and_reads_is_part_of_the_task(tmp_path, name, changed):
    path = stored(tmp_path)
    with (path / "source/coin.py").open("a") as code:
        code.write("import helper\n")
    for each in ("helper.py", "odds.txt"):
        (path / "source" / each).write_text("1")
    home, run = shutil.copytree(path / "source", tmp_path / "home"), StoredRun.open(path)
    study, _ = resuming.study_of(run, [f"env.source={home}/coin.py:Coin"])
    assert resuming.revision_of(run, study).task == []
    (home / name).write_text("2")
    assert resuming.revision_of(run, study).task == [changed]


def test_each_task_keeps_its_best_and_a_rewind_moves_the_change_back(tmp_path):
    folder = TrialDirectory(tmp_path / "trial")
    folder.write_changes([Change(2, 1)])
    for iteration, score in enumerate([9, 8, 2, 1, 0], 1):
        kept = folder.save(snapshot(iteration, score), keep=1)
    assert (iterations(kept), best_of(kept).iteration) == ([1, 3, 5], 3)
    for each in kept[1:]:
        (each.path / "arrays.npz").unlink()
    folder.rewind()
    assert (folder.is_current(1), folder.is_current(2)) == (False, True)
