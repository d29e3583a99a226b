"""The `score` setting decides checkpoints, searches and stops."""

import csv
from dataclasses import replace

import pytest

from harness import check, config, evaluate
from harness.config.settings import Stop
from harness.runs.summary import TrialSummary, is_finished
from harness.runs.trial_directory import TrialDirectory, best_of
from harness.training.tune.missing_metric import MissingMetric
from harness.training.tune.searcher import TrialQueue
from tests.runs.test_trial_directory import iterations, snapshot
from tests.support import case, experiment, made_up_result, write
from tests.training.test_recorder import recorder_for
from tests.training.test_resume import rows
from tests.training.test_runs import SMALL, summary
from tests.training.test_sweeps import WAGES, asha_for

OUTCOMES = SMALL | {"preset": "rllib", "env": {"source": case("scored.py:Outcomes")}}
LOW_COST = {"metric": "info/cost", "mode": "min"}
NAMED = {"score_metric": "info/cost", "score_mode": "min"}


@pytest.mark.ray
def test_an_evaluations_lowest_value_picks_the_checkpoint_until_a_resume_names_another(
    cli, tmp_path
):
    settings = OUTCOMES | {"tags": [2026], "env": OUTCOMES["env"] | {"one_per_process": False}}
    settings |= {"score": {"metric": "evaluation/info/worn", "mode": "min"}}
    settings["evaluation"] = {"every": 2, "final_episodes": 0}
    settings |= {"checkpoint": {"keep": 1}, "stop": {"iterations": 7}}
    trained = cli("train", write(tmp_path, settings), "--out", run := tmp_path / "run")
    assert trained.returncode == 0, trained.stderr
    assert "evaluation/info/worn (min)" in trained.stdout and "▁" in trained.stdout
    assert "Warning" not in trained.stdout
    kept = sorted(each.name[-1] for each in run.glob("tune/trial_000/checkpoint_*"))
    assert kept == ["2", "7"] and evaluate(run, episodes=1)["iteration"] == 2
    (trial,) = summary(run)["trials"]
    assert (trial["score_metric"], trial["score_mode"]) == ("evaluation/info/worn", "min")
    assert trial["score"] == rows(run)[5]["evaluation"]["info"]["worn"]
    with (run / "tune/trial_000/progress.csv").open() as file:
        sixth = list(csv.DictReader(file))[5]
    assert sixth["score"] == sixth[sixth["score_metric"]] == str(trial["score"])

    (run / "summary.json").write_text("")
    changes = ["score=info/cost", "score.mode=min", "stop={iterations: 20, score: 1.5}", "notes=n"]
    resumed = cli("resume", run, *(f"--set={each}" for each in changes))
    assert resumed.returncode == 0, resumed.stderr
    assert "The task changes with score" in resumed.stdout
    (trial,) = (found := summary(run))["trials"]
    assert (found["tags"], found["notes"]) == (["2026"], "n")
    assert (trial["iterations"], trial["score"], trial["score_metric"]) == (8, 1, "info/cost")
    assert trial["best_checkpoint"].endswith("8")


@pytest.mark.ray
def test_pbt_copies_the_trial_with_the_lowest_score_once_there_is_one(cli, tmp_path):
    search = {"space": {"env.args.cost": {"grid": [1, 3]}}, "scheduler": "pbt", "every": 1}
    settings = OUTCOMES | {"search": search, "stop": {"iterations": 3}}
    settings["evaluation"] = {"every": 2, "final_episodes": 0}
    settings |= {"score": LOW_COST | {"metric": "evaluation/info/cost"}}
    result = cli("train", write(tmp_path, settings), "--out", run := tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "Make search.every a multiple of evaluation.every" in result.stdout
    # A copy has no score until it is evaluated itself.
    assert [row["score"] for row in rows(run, "trial_000")] == [None, 1, 1]
    assert [row["score"] for row in rows(run, "trial_001")] == [None, 3, None]


@pytest.mark.ray
def test_a_metric_that_never_appears_ends_the_run_and_keeps_its_weights(cli, tmp_path):
    settings = OUTCOMES | {"score": "info/sucess", "stop": {"score": 0.2}, "seeds": [0, 1]}
    result = cli("train", write(tmp_path, settings), "--out", run := tmp_path / "run", cores=1)
    assert result.returncode == 2, result.stderr
    assert "info/sucess, which has not appeared by iteration 10" in result.stderr
    assert "Did you mean info/success?" in result.stderr
    assert "so far: info/cost, info/on_course, info/success, info/worn, " in result.stderr
    trials = summary(run)["trials"]
    assert [(t["status"], t["checkpoint_iteration"]) for t in trials] == [
        ("failed", 10),
        ("failed", None),
    ]


def outcomes_of(settings, results, setting="score"):
    """For each result: None, or whether the wait for the metric is over."""
    watch, loaded, found = MissingMetric(setting), experiment(**settings), []
    for number, own in enumerate(results, 1):
        watch.add(loaded, result := made_up_result(number, score_metric=loaded.score_metric, **own))
        problem = watch.problem(loaded, result)
        found.append(problem and problem[1])
    return found


@pytest.mark.ray
def test_a_misspelt_curriculum_metric_ends_the_run(cli, tmp_path):
    stages = {"metric": "info/sucess", "stages": [{"until": 0.2}, {"args": {"cost": 2}}]}
    settings = OUTCOMES | {"curriculum": stages, "stop": {"iterations": 50}}
    result = cli("train", write(tmp_path, settings), "--out", run := tmp_path / "run")
    assert result.returncode == 2 and summary(run)["trials"][0]["iterations"] == 10
    assert "curriculum.metric is info/sucess, which has not appeared" in result.stderr
    assert "Did you mean info/success?" in result.stderr


def test_how_long_a_missing_metric_is_waited_for():
    info, evaluated = {"score": "info/x"}, {"score": "evaluation/info/x"}
    assert outcomes_of(info, [{}, {"done": True}]) == [False, True]
    assert outcomes_of(info, [{"episodes": 0}] * 12 + [{}] * 10)[11:] == [None, *[False] * 9, True]
    assert outcomes_of(info, [{"score": 1}, *[{}] * 12, {"done": True}]) == [None] * 14
    assert outcomes_of(evaluated, [{}] * 12 + [{"evaluation": {}}])[-2:] == [None, True]
    # Training has it, so the name is right.
    assert outcomes_of(evaluated, [{"info": {"x": 1}}] + [{"evaluation": {}}] * 12)[-1] is False
    staged = info | {"curriculum": {"metric": "iterations", "stages": [{"until": 99}, {}]}}
    assert outcomes_of(staged, [{"curriculum_stages": 2}] * 12) == [None] * 12


def test_check_plays_to_an_episodes_end_before_it_warns_of_an_info(tmp_path):
    settings = OUTCOMES | {"env": OUTCOMES["env"] | {"args": {"length": 200}}}
    assert check(write(tmp_path, settings | {"score": "info/success"}))["notes"] == []
    (note,) = check(write(tmp_path, settings | {"score": "info/zzz"}))["notes"]
    assert "no info has had zzz so far. They have had cost, on_course, success, worn" in note


def test_stop_score_is_a_ceiling_when_lower_is_better_and_only_a_confirmed_one_counts():
    trial = TrialSummary("trial_000", {}, 0, "columnar", iterations=1, score=0.1, **NAMED)
    assert not is_finished(trial, Stop(score=0.5))
    trial.reached = {"score": 0.5}
    assert [is_finished(trial, Stop(score=s)) for s in (0.6, 0.5, 0.4)] == [True, True, False]


def test_a_named_score_takes_the_place_of_ratings_and_the_common_score(tmp_path):
    folders = [TrialDirectory(tmp_path / name) for name in "ab"]
    for folder, scores, common in zip(folders, ([3, 1, 2], [None, 5, 4]), (0, 9), strict=True):
        for iteration, score in enumerate(scores, 1):
            plain = snapshot(iteration, score)
            league = {"ratings": {"1": [-50, 1], "2": [90, 1], "3": [0, 1]}}
            metadata = plain.metadata | NAMED | {"league": league, "common_score": common}
            folder.save(replace(plain, metadata=metadata), keep=1)
    kept = [folder.checkpoints()[0] for folder in folders]
    assert list(map(iterations, kept)) == [[2, 3], [3]]
    assert best_of(kept[0]).score.value == 1
    assert made_up_result(**NAMED, self_play={}, score=2, common_score=9).standing.gain == -2


def test_asha_stops_the_higher_cost_and_waits_for_a_new_score(tmp_path):
    *_, decide = asha_for(tmp_path, WAGES)
    assert decide(0, score=1, **NAMED) == decide(1, **NAMED) == "CONTINUE"
    assert decide(1, score=2, score_age=1, **NAMED) == "CONTINUE"
    assert (decide(1, score=2, **NAMED), decide(2, score=0.5, **NAMED)) == ("STOP", "CONTINUE")


def test_optuna_moves_towards_the_lowest_score_and_skips_trials_without_one(tmp_path):
    search = {"space": {"training.gamma": {"uniform": [0, 1]}}, "searcher": "optuna", "samples": 40}
    recorder = recorder_for(tmp_path, OUTCOMES | {"score": LOW_COST, "search": search})
    queue, misses = TrialQueue(config.load(tmp_path / "experiment.yaml"), recorder, 1), []
    for number in range(40):
        state = recorder.trials[queue.suggest("")["trial"]["id"]]
        misses.append(abs(state.summary.params["training.gamma"] - 0.3))
        state.summary.status, state.summary.score = "finished", misses[-1] if number % 9 else None
        state.has_ended = True
        queue.take_back(state)
    # Draws at random would miss by 0.25 at the median.
    assert sorted(misses[12:])[14] < 0.15
