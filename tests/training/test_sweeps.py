"""Searchers, schedulers, trackers and queues, through the command."""

import json
import random
import shlex
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest

from harness import config, report
from harness.config.search import Distribution
from harness.config.sweep import plain
from harness.hardware.inventory import Machine
from harness.runs import checkpoint
from harness.training.tune.pbt import perturbed
from harness.training.tune.schedulers import Asha
from harness.training.tune.searcher import TrialQueue
from tests.support import case, made_up_result, write
from tests.training.test_recorder import recorder_for
from tests.training.test_resume import rows
from tests.training.test_runs import SMALL, summary

PAID = SMALL | {"env": {"source": case("teamwork.py:Paid")}}


@pytest.mark.ray
def test_asha_stops_the_worse_trial_and_both_trackers_get_the_results(cli, tmp_path):
    settings = PAID | {
        "search": {"space": {"env.args.wage": {"grid": [2, 1]}}, "scheduler": "asha", "every": 2},
        "stop": {"iterations": 4},
        "tracking": {"mlflow": True, "wandb": {"mode": "offline"}},
    }
    run = tmp_path / "run"
    arguments = ("train", write(tmp_path, settings), "--out", run)
    # On one core, the trials run one at a time.
    result = cli(*arguments, env={"HOME": str(tmp_path)}, cwd=tmp_path, cores=1)
    assert result.returncode == 0, result.stderr
    trials = summary(run)["trials"]
    assert [(t["status"], t["stopped_early"], t["checkpoint_iteration"]) for t in trials] == [
        ("finished", False, 4),
        ("finished", True, 2),
    ]
    assert "seed 0 stopped early at iteration 2" in (run / "report.html").read_text()
    with sqlite3.connect(run / "mlflow.db") as store:
        logged = store.execute("select value, step from metrics where key = 'return_mean'")
        assert sorted(logged) == [(16, 40), (16, 80), (32, 40), (32, 80), (32, 120), (32, 160)]
    logs = [file.read_bytes() for file in run.glob("wandb/offline-run-*/*.wandb")]
    # W&B's process must not work in Tune's folder for the trial, which a restart deletes.
    assert not any(b"driver_artifacts" in log for log in logs)
    assert [b"return_mean" in log for log in logs] == [True, True]


@pytest.mark.ray
def test_pbt_replaces_the_worst_with_the_best_and_goes_on_after_a_resume(cli, tmp_path):
    space = {"env.args.wage": {"grid": [1, 3]}, "training.lr": {"uniform": [1e-3, 1.1e-3]}}
    settings = PAID | {"search": {"space": space, "scheduler": "pbt", "every": 2}}
    settings |= {"stop": {"iterations": 3}, "checkpoint": {"keep": 9}}
    run = tmp_path / "run"
    result = cli("train", write(tmp_path, settings), "--out", run)
    assert result.returncode == 0, result.stderr
    worst = rows(run, "trial_000")
    # As a copy of the best, it is ranked on its own episodes alone.
    wage = worst[2]["config"]["trial"]["env.args.wage"]
    assert [row["return_mean"] for row in worst] == pytest.approx([16, 16, 16 * wage])
    assert summary(run)["trials"][0]["params"]["env.args.wage"] == wage

    result = cli("resume", run, "--set", "stop.iterations=5")
    assert result.returncode == 0, result.stderr
    for trial in summary(run)["trials"]:
        assert [row["iterations"] for row in rows(run, trial["id"])] == [1, 2, 3, 4, 5]
        assert 1e-3 <= trial["params"]["training.lr"] <= 1.1e-3


@pytest.mark.parametrize(
    ("space", "value", "neighbours"),
    [
        ({"uniform": [0, 11]}, 10.0, {8, 11}),
        ({"randint": [0, 1000]}, 11, {9, 13}),
        ({"choice": [[n] for n in range(99)]}, [0], {"[0]", "[1]"}),
    ],
)
def test_pbt_moves_three_values_in_four_to_a_neighbour_within_the_space(space, value, neighbours):
    rng = random.Random(0)
    found = [plain(perturbed(value, Distribution(**space), rng)) for _ in range(1000)]
    assert 0.7 < np.mean([each in neighbours for each in found]) < 0.8 and neighbours < set(found)


@pytest.mark.ray
def test_pbt_makes_the_same_choices_from_the_same_seed(cli, tmp_path):
    space = {"training.lr": {"loguniform": [1e-4, 1e-1]}, "training.gamma": {"uniform": [0, 1]}}
    settings = SMALL | {"env": {"source": case("tasks.py:Recall")}, "stop": {"iterations": 6}}
    settings["search"] = {"space": space, "samples": 3, "scheduler": "pbt", "every": 1}
    histories = []
    for run in (tmp_path / "a", tmp_path / "b"):
        result = cli("train", write(tmp_path, settings), "--out", run)
        assert result.returncode == 0, result.stderr
        trials = (rows(run, trial["id"]) for trial in summary(run)["trials"])
        histories.append([(row["config"], row["score"]) for each in trials for row in each])
    assert histories[0] == histories[1]
    assert len({config["trial"]["training.lr"] for config, _ in histories[0]}) > 3


@pytest.mark.ray
def test_optuna_runs_in_a_queue_and_the_reports_command_gives_the_best_trial_again(cli, tmp_path):
    for name, wage in (("one", 1), ("two", 2)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "wage.py").write_text(f"WAGE = {wage}")
        (tmp_path / name / "mine.py").write_text(
            "from wage import WAGE\nfrom tests.cases.tasks import Recall\n"
            "class Mine(Recall):\n    def reward(self, *a): return WAGE * super().reward(*a)\n"
        )
    settings = SMALL | {"env": {"source": "mine.py:Mine"}, "stop": {"iterations": 2}}
    search = {"space": {"training.lr": {"loguniform": [1e-3, 1e-1]}}, "searcher": "optuna"}
    files = [
        write(tmp_path / "one", settings | {"name": "x", "training": {"vf_loss_coeff": 1e39}}),
        write(tmp_path / "two", settings | {"name": "y", "search": search}),
    ]
    result = cli("train", *files, "--out", "all", cwd=tmp_path)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "Failed: x")
    assert "The loss of policy shared is" in summary(tmp_path / "all/x")["trials"][0]["error"]
    assert (tmp_path / "all/y/source/wage.py").read_text() == "WAGE = 2"

    line = shlex.split(report(tmp_path / "all/y")["reproduce"])
    assert cli(*line[1:], "--out", tmp_path / "again").returncode == 0
    first, second = (
        checkpoint.read(tmp_path / run / "tune/trial_000/checkpoint_000002")
        for run in ("all/y", "again")
    )
    np.testing.assert_equal(first.policies, second.policies)
    assert first.score == second.score > 2.5


def test_optuna_converges_gives_every_seed_the_same_draw_and_remembers_after_a_resume(tmp_path):
    space = {"training.gamma": {"uniform": [0, 1]}, "model.fcnet_hiddens": {"choice": [[4], [8]]}}
    search = {"space": space, "searcher": "optuna", "samples": 40}
    recorder = recorder_for(tmp_path, {"search": search, "seeds": [0, 1], "model": None})
    study = config.load(tmp_path / "experiment.yaml")
    for count in (61, 19):  # The second queue is a resumed run's.
        queue = TrialQueue(study, recorder, 1)
        for _ in range(count):
            state = recorder.trials[queue.suggest("")["trial"]["id"]]
            assert queue.suggest("") is None
            entry = state.summary
            entry.status, entry.score = "finished", -abs(entry.params["training.gamma"] - 0.3)
            state.has_ended = True
            queue.take_back(state)
    entries = [state.summary for state in recorder.trials.values()]
    assert [each.params for each in entries[::2]] == [each.params for each in entries[1::2]]
    # Draws at random would miss by 0.25 at the median.
    assert np.median([each.score for each in entries[20:50]]) > -0.12
    known = queue._optuna._study.trials
    assert [trial.value for trial in known] == [each.score for each in entries[::2]]
    assert queue.suggest("") == TrialQueue.FINISHED


def test_a_trial_that_restarts_goes_ahead_of_those_that_have_not_started(tmp_path):
    recorder = recorder_for(tmp_path, {"seeds": [0, 1, 2]})
    queue = TrialQueue(config.load(tmp_path / "experiment.yaml"), recorder, 2)
    assert [queue.suggest("")["trial"]["seed"] for _ in range(2)] == [0, 1]
    assert queue.suggest("") is None
    queue.take_back(recorder.trials["trial_001"], restart=True)
    assert queue.suggest("")["trial"]["seed"] == 1
    queue.close()
    for name in ("trial_000", "trial_001"):
        assert queue.suggest("") is None
        queue.take_back(recorder.trials[name])
    assert queue.suggest("") == TrialQueue.FINISHED


def asha_for(folder, space, earlier=(), **settings):
    """The recorder and the queue, and a function that gives ASHA a trial's result."""
    search = {"space": space, "scheduler": "asha", "every": 2}
    recorder = recorder_for(folder, {"search": search} | settings)
    for number, result in earlier:
        recorder.run.trial(f"trial_{number:03}").append(result.row())
    study = config.load(folder / "experiment.yaml")
    queue = TrialQueue(study, recorder, 1)
    asha = Asha(study.experiment.search, recorder, queue)

    def decide(number, iteration=2, **fields):
        name = f"trial_{number:03}"
        recorder.trials[name].latest = made_up_result(iteration, **fields)
        return asha.on_trial_result(None, SimpleNamespace(config={"trial": {"id": name}}), {})

    return recorder, queue, decide


WAGES = {"env.args.wage": {"grid": [1, 2, 3]}}


def test_asha_remembers_the_scores_from_before_a_resume(tmp_path):
    *_, decide = asha_for(tmp_path, {}, [(0, made_up_result(2, score=5))], seeds=[0, 1])
    assert [decide(1, n, score=1) for n in (1, 2)] == ["CONTINUE", "STOP"]


def test_asha_does_not_rank_a_trial_that_has_no_score_in_its_stage(tmp_path):
    *_, decide = asha_for(tmp_path, WAGES)
    assert decide(0, score=5, curriculum_stages=2) == "CONTINUE"
    assert decide(1, curriculum_stages=2) == "CONTINUE"
    assert decide(1, 3, score=-9, curriculum_stages=2, curriculum_stage=1) == "CONTINUE"
    assert decide(2, score=99, curriculum_stages=2) == "STOP"


def test_asha_compares_a_curriculum_with_none_only_on_the_same_task(tmp_path):
    staged = {"metric": "iterations", "stages": [{"until": 1}, {}]}
    *_, decide = asha_for(tmp_path, {"curriculum": {"grid": [None, staged]}} | WAGES)
    assert decide(0, score=2.5) == "CONTINUE"
    assert decide(3, score=1, curriculum_stages=2) == "CONTINUE"
    assert decide(4, score=3.4, curriculum_stages=2, curriculum_stage=1) == "CONTINUE"
    assert decide(1, score=2.6) == "STOP"


@pytest.mark.ray
def test_asha_takes_back_the_stop_of_a_seed_whose_configuration_is_better(cli, tmp_path):
    (tmp_path / "luck.py").write_text(
        "import itertools, pathlib\nfrom tests.cases.teamwork import Paid\n"
        "def make(wage):\n"
        "    stopped = pathlib.Path('run/tune/trial_002/checkpoint_000002').exists()\n"
        "    return Paid(wage=wage if wage == 2 or stopped else 1)\n"
    )
    search = {"space": {"env.args.wage": {"grid": [2, 9]}}, "scheduler": "asha", "every": 2}
    settings = SMALL | {"env": {"source": "luck.py:make"}, "search": search, "seeds": [0, 1]}
    file = write(tmp_path, settings | {"stop": {"iterations": 3}})
    result = cli("train", file, "--out", "run", cwd=tmp_path, cores=1)
    assert result.returncode == 0, result.stderr
    assert "trial_002 goes on, as its other seeds have done better" in result.stdout
    trials = summary(tmp_path / "run")["trials"]
    assert [(t["iterations"], t["stopped_early"]) for t in trials] == [(3, False)] * 4
    assert [row["score"] for row in rows(tmp_path / "run", "trial_002")] == [16, 16, 80]


@pytest.mark.ray
def test_pbt_goes_on_when_the_trial_that_the_others_wait_for_fails(cli, tmp_path):
    space = {"env.args.fault": {"grid": ["none", "raise"]}}
    settings = SMALL | {"env": {"source": case("tasks.py:Faulty")}, "stop": {"iterations": 3}}
    settings |= {"search": {"space": space, "scheduler": "pbt", "every": 2}}
    settings["recovery"] = {"restarts": 0}
    result = cli("train", write(tmp_path, settings), "--out", tmp_path / "run", cores=1)
    trials = json.loads((tmp_path / "run/summary.json").read_text())["trials"]
    assert result.returncode == 1
    assert [(t["status"], t["iterations"]) for t in trials] == [("finished", 3), ("failed", 1)]


@pytest.mark.ray
@pytest.mark.parametrize("memory", [None, 1.5], ids=["all keep their process", "they take turns"])
def test_pbt_lets_an_episode_end_that_is_longer_than_a_round(cli, monkeypatch, tmp_path, memory):
    space = {"env.args.wage": {"grid": [1, 2]}}
    settings = SMALL | {"env": {"source": case("teamwork.py:Long")}, "stop": {"iterations": 5}}
    settings["search"] = {"space": space, "scheduler": "pbt", "every": 2}
    if memory:
        monkeypatch.setattr(Machine, "memory", lambda _: int(memory * 2**30))
    result = cli("train", write(tmp_path, settings), "--out", tmp_path / "run", cores=1)
    assert result.returncode == 0, result.stderr
    worse, better = (rows(tmp_path / "run", name) for name in ("trial_000", "trial_001"))
    # Four agents earn their wage for 150 steps.
    if memory:
        expected = [(40, None), (150, 1200), (190, 1200), (300, 1200), (340, 1200)]
    else:
        expected = [(40, None), (80, None), (120, None), (160, 1200), (200, 1200)]
    assert [(row["env_steps"], row["return_mean"]) for row in better] == expected
    replaced = 2 if memory else 4
    assert [row["return_mean"] for row in worse[replaced - 1 : replaced + 1]] == [600, None]
