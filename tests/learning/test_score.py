"""The `score` setting, in a trial's results and snapshots."""

import numpy as np
import pytest

from tests.backends.support import settings
from tests.support import case


def outcomes(score, args=None, **sections):
    return settings("scored.py:Outcomes", args=args) | {"score": score} | sections


@pytest.mark.parametrize("sampler", ["columnar", "rllib"])
def test_an_info_on_the_last_step_is_a_rate_over_episodes(build, sampler):
    trainer = build(outcomes("info/success", {"length": 2}), sampler=sampler)
    result = trainer.step().row()
    lengths = [episode.length for episode in trainer.recent_episodes]
    assert result["score"] == lengths.count(2) / len(lengths) == pytest.approx(0.25, abs=0.02)
    assert result["score_count"] == result["episodes"] == len(lengths)
    assert result["info"]["on_course"] == pytest.approx(2 * lengths.count(2) / sum(lengths))
    assert (result["score_metric"], result["score_mode"]) == ("info/success", "max")
    assert result["default_score"] == result["return_mean"] and result["default_score_sem"] > 0
    assert result.keys().isdisjoint({"score_sem", "score_age"})


def test_each_agent_that_reports_an_info_counts_once(build):
    result = build(settings("scored.py:Pair") | {"score": "info/success"}).step().row()
    assert result["info"] == {"success": 0.5, "won": 1}
    assert result["score_count"] == 2 * 120


def test_without_the_setting_nothing_is_added(build):
    trainer = build(outcomes(None))
    assert {key for key in trainer.step().row() if "score" in key} == {"score", "score_sem"}
    assert {key for key in trainer.snapshot().metadata if "score" in key} == {"score", "scores"}


@pytest.mark.parametrize(
    "metric", ["score", "return_mean", "episode_len_mean", "policies/shared/return_mean"]
)
def test_a_mean_over_episodes_has_its_standard_error_and_is_never_negated(build, metric):
    result = build(outcomes({"metric": metric, "mode": "min"})).step().row()
    assert result["score"] == 2.5
    assert result["score_sem"] == pytest.approx(np.std([1, 3, 3, 3] * 12, ddof=1) / 48**0.5)


def test_an_evaluations_score_is_carried_on_but_not_into_later_checkpoints(build):
    config = outcomes("evaluation/info/cost", evaluation={"every": 2, "args": {"cost": 7}})
    trainer, seen = build(config), []
    for _ in range(3):
        result, snapshot = trainer.step().row(), trainer.snapshot()
        seen.append((result["score"], result.get("score_age"), snapshot.score))
    assert seen == [(None, None, None), (7, None, 7), (7, 1, None)]
    assert snapshot.latest_score == 7

    config["evaluation"]["every"] = 5
    for start, expected in ((snapshot, (7, 2)), (snapshot.without_episodes(), (None, None))):
        (resumed := build(config)).load_snapshot(start)
        result = resumed.step().row()
        assert (result["score"], result.get("score_age")) == expected


@pytest.mark.parametrize(("own", "expected"), [({}, [0, 1]), ({"mode": "max"}, [0, 0])])
def test_a_curriculum_follows_the_scores_mode_unless_it_names_one(build, own, expected):
    stages = [{"args": {"cost": 1}, "until": 2}, {"args": {"cost": 3}}]
    score = {"metric": "info/cost", "mode": "min"}
    trainer = build(outcomes(score, curriculum={"stages": stages} | own))
    assert [trainer.step().row()["curriculum_stage"] for _ in expected] == expected


def test_a_score_from_one_stage_does_not_count_for_the_next(build):
    stages = [{"args": {"cost": 5}, "until": 2}, {"args": {"cost": 1}, "until": 2}, {}]
    config = outcomes("evaluation/info/cost", curriculum={"stages": stages})
    trainer = build(config | {"evaluation": {"every": 2}})
    results = [trainer.step().row() for _ in range(5)]
    seen = [(each["curriculum_stage"], each["score"]) for each in results]
    assert seen == [(0, None), (0, 5), (1, None), (1, 1), (1, 1)]
    assert not any("missing_curriculum_metric" in each for each in results)


@pytest.mark.ray
@pytest.mark.parametrize(
    ("name", "metric", "expected"),
    [("PerEpisode", "callbacks/answer", [42, 42]), ("PerIteration", "doubled", [240, 480])],
)
def test_a_callbacks_metric_is_the_score_of_its_own_iteration(build, name, metric, expected):
    config = outcomes(metric)
    config["rllib"]["callbacks"] = {"callbacks_class": case(f"callbacks.py:{name}")}
    algorithm = build(config, sampler="rllib").algorithm
    results = [algorithm.train() for _ in expected]
    assert [each["score"] for each in results] == expected
    assert "score_age" not in results[1] and results[1]["default_score"] == 2.5
    assert algorithm.snapshot().score == expected[1]


def test_self_play_keeps_its_rating_beside_the_score(build):
    metric = "self_play/opponents/random/win_rate"
    trainer = build(settings("games.py:Higher") | {"self_play": True, "score": metric})
    result = trainer.step().row()
    record = result["self_play"]["opponents"]["random"]
    wins = round(record["win_rate"] * record["games"])
    games = [1] * wins + [0] * (record["games"] - wins)
    assert result["score"] == record["win_rate"]
    assert result["score_sem"] == pytest.approx(np.std(games) / len(games) ** 0.5)
    assert result["default_score"] == result["self_play"]["rating"]
    assert trainer.snapshot().score == result["score"]
