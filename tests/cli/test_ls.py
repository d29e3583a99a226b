import json

import pytest

from harness.runs.directory import RunDirectory
from harness.runs.summary import Summary, TrialSummary
from tests.released.stored import STORED


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(path, status="finished", trials=(), env="airnet", name=None, **fields):
    run = RunDirectory.create("", path)
    trials = [TrialSummary(f"trial_{n:03}", {}, n, "columnar", **t) for n, t in enumerate(trials)]
    summary = Summary(name or path.name, "PPO", "torch", status, trials, **fields)
    run.write_experiment({"env": {"source": env}}, {})
    run.write_json("plan.json", {"env": env})
    run.write_json("summary.json", summary.to_json())
    return run


def listed(cli, *arguments):
    result = cli("ls", *arguments, "--json")
    document = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.returncode, document["ok"]) == (0, True)
    return {run["path"].removeprefix("runs/"): run for run in document["runs"]}


def test_a_run_is_summed_up_in_a_line(tmp_path, cli):
    trials = [{"env_steps": 1000, "seconds": 1900.0, "score": score} for score in (0.25, 0.5)]
    make_run(tmp_path / "runs/a", "failed", trials, "/p/w.py:W", tags=["x", "y"], notes="try\n2")
    expected = {"name": "a", "environment": "w.py:W", "tags": ["x", "y"], "notes": "try\n2"}
    expected |= {"trials": 2, "env_steps": 2000, "best_score": 0.5, "seconds": 3800}
    assert listed(cli)["a"].items() >= expected.items()
    _, line = cli("ls").stdout.splitlines()
    assert line.split()[:7] == ["runs/a", "failed", "w.py:W", "2", "2,000", "0.5", "1:03:20"]
    assert line.endswith("x,y   try 2")


@pytest.mark.parametrize(
    ("trials", "best"),
    [
        ([{"score": s, "score_metric": "m", "score_mode": "min"} for s in (3, 1, None, 2)], 1),
        ([{"score": 9}, {"score": 1, "curriculum_stage": 1}], 1),
        ([{"score": 9}, {"score": 1, "task": 1}], 1),
        ([{"score": 1500, "self_play": True, "common_score": 0.5}], 0.5),
        ([{"score": 3, "score_metric": "m", "self_play": True, "common_score": 0.5}], 3),
        ([{"score": float("nan")}, {"score": -2}], -2),
        ([{"return_mean": 4, "score_metric": "evaluation/score"}], None),
    ],
)
def test_the_best_score_follows_the_runs_own_measure(tmp_path, cli, trials, best):
    make_run(tmp_path / "runs/a", trials=trials)
    assert listed(cli)["a"]["best_score"] == best


def test_each_run_has_its_true_status(tmp_path, cli):
    runs = tmp_path / "runs"
    live, killed, _ = (make_run(runs / name, "running") for name in ("live", "killed", "copied"))
    with killed.held():
        pass
    (make_run(runs / "cut").path / "summary.json").write_text('{"format": 3, "na')
    (make_run(runs / "newer").path / "summary.json").write_text('{"format": 99}')
    (make_run(runs / "no-summary").path / "summary.json").unlink()
    (make_run(runs / "no-settings").path / "experiment.yaml").unlink()
    (make_run(runs / "bad-plan").path / "plan.json").write_text("[")
    with live.held(), RunDirectory.create("", runs / "starting").held():
        found = listed(cli)
        result = cli("ls")
    assert {name: run["status"] for name, run in found.items()} == {
        **dict.fromkeys(("live", "starting"), "running"),
        **dict.fromkeys(("killed", "copied"), "interrupted"),
        **dict.fromkeys(("cut", "newer", "no-summary", "no-settings"), "damaged"),
        "bad-plan": "finished",
    }
    assert "newer harness" in found["newer"]["problem"]
    assert found["bad-plan"]["environment"] == "airnet"
    assert (len(result.stdout.splitlines()), result.stderr.count("Warning: ")) == (10, 4)


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ("--status interrupted", ["lr-high"]),
        ("--status failed --status finished", ["base", "lr-low"]),
        ("--tag a", ["base", "lr-low"]),
        ("--tag a --tag b", ["lr-low"]),
        ("--name LR", ["lr-high", "lr-low"]),
        ("--name *w", ["lr-low"]),
        ("--env pendulum --tag a", ["lr-low"]),
        ("--env home", []),
    ],
)
def test_filters(tmp_path, cli, filters, names):
    make_run(tmp_path / "runs/base", tags=["a"])
    make_run(tmp_path / "runs/lr-high", "running", env="/home/p.py:Pendulum")
    make_run(tmp_path / "runs/lr-low", "failed", env="/home/p.py:Pendulum", tags=["a", "b"])
    assert list(listed(cli, *filters.split())) == names


def test_users_text_cannot_control_the_terminal(tmp_path, cli):
    text = "[red]\x1b[2J\x9b\u202e\rx"
    make_run(tmp_path / "runs" / f"a\n{text}", env=text, name=f"b{text}", tags=[text], notes=text)
    _, line = cli("ls").stdout.removesuffix("\n").split("\n")
    assert line.isprintable()
    assert line.count("[red][2J") == 5


def test_stored_runs_of_every_format_are_listed(cli):
    runs = listed(cli, STORED).values()
    assert len(runs) >= 10
    assert all(r["status"] == "finished" and r["environment"] for r in runs)
    assert None not in [run["best_score"] for run in runs]


def test_a_project_with_no_runs_is_no_error_and_a_wrong_folder_is(cli):
    assert listed(cli) == {}
    assert "There are no runs" in cli("ls").stderr
    for arguments, text in [
        (["rnus"], "Cannot list rnus"),
        (["s3://bucket"], "local folder"),
        (["--status", "done"], "finished"),
    ]:
        result = cli("ls", *arguments)
        assert (result.returncode, text in result.stderr) == (2, True)
