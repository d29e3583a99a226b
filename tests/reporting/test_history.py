import numpy as np
import pytest

from harness import ConfigError
from harness.reporting.history import History
from harness.reporting.plots import band, series
from harness.runs import atomic
from harness.runs.trial_directory import Change
from tests.reporting.runs import row, write_rows


def append(trial, content):
    with (trial.path / "result.json").open("ab") as file:
        file.write(content)


def test_metrics_may_come_and_go_and_change_their_kind(tmp_path):
    rows = [
        row(1, 1.0, own={"a/b": 1, "c": "text"}),
        row(2, 2.0, evaluation={"return_mean": 7.0}, own={"c": 2.5}),
        row(3, float("nan"), own=None),
    ]
    history = History(write_rows(tmp_path, rows))
    np.testing.assert_equal(history["score"], [1, 2, np.nan])
    np.testing.assert_equal(history["evaluation/return_mean"], [np.nan, 7, np.nan])
    np.testing.assert_equal(history["own/a/b"], [1, np.nan, np.nan])
    np.testing.assert_equal(history["own/c"], [np.nan, 2.5, np.nan])
    assert history.latest("score").tolist() == [2]


def test_a_score_that_is_carried_over_is_no_point(tmp_path):
    named = {"score_metric": "own", "default_score": 7.0}
    rows = [row(1, 1.0, own=1.0, **named), row(2, 1.0, score_age=1, **named)]
    np.testing.assert_equal(History(write_rows(tmp_path, rows))["score"], [1, np.nan])


def test_a_score_that_a_resume_changed_is_one_metric_throughout(tmp_path):
    named = {"score_metric": "info/cost", "default_score": 7.0}
    assert History(write_rows(tmp_path, [row(1, 1.0, **named), row(2, 8.0)]))["score"].tolist() == [
        7,
        8,
    ]
    history = History(write_rows(tmp_path, [row(1, 6.0), row(2, 8.0, **named)]))
    assert (history["score"].tolist(), history["default_score"].tolist()) == ([94, 92], [6, 7])


def test_a_growing_file_is_followed_through_half_lines_faults_and_rewinds(tmp_path):
    trial = write_rows(tmp_path, [row(1, 1.0, trial_id="a")])
    history, line = History(trial), atomic.as_json(row(2, 2.0, trial_id="a"), None)
    append(trial, line[:40])
    history.update()
    assert len(history) == 1
    append(trial, line[40:] + b"[cut\n" + atomic.as_json(row(2, 5.0, trial_id="a"), None))
    history.update()
    assert (history["score"].tolist(), history.unreadable_lines) == ([1, 5], 1)
    write_rows(tmp_path, [row(n, 9.0, trial_id="ab"[n > 1]) for n in range(1, 6)])
    history.update()
    assert (history["score"].tolist(), history.resumed_at) == ([9] * 5, [10])


def test_a_long_file_reads_as_the_rows_do_and_a_bad_value_in_it_is_named(tmp_path):
    rows = [row(n, n / 7) | ({"late": n} if n > 5000 else {}) for n in range(1, 6001)]
    trial = write_rows(tmp_path, rows)
    history = History(trial)
    assert history["score"].tolist() == [each["score"] for each in trial.rows()]
    np.testing.assert_equal(history["late"], [each.get("late", np.nan) for each in rows])
    rows[4321]["return_mean"] = "7"
    with pytest.raises(ConfigError, match="iteration 4322: return_mean is '7'"):
        History(write_rows(tmp_path, rows))


def test_the_latest_value_is_never_from_an_earlier_task(tmp_path):
    trial = write_rows(tmp_path, [row(1, 1.0, own=3), row(2, 2.0)])
    assert History(trial).latest("own").tolist() == [3]
    trial.write_changes([Change(1, 1)])
    assert History(trial).latest("own").tolist() == []


def test_a_long_curve_keeps_its_ends_and_averages_between():
    steps = np.arange(100_000.0)
    x, y = series(steps, 3 * steps + np.where(steps % 2, 1, -1))
    assert (len(x), x[0], x[-1]) == (500, 0, 99_999)
    np.testing.assert_allclose(y[1:-1], 3 * x[1:-1], atol=0.01)


def test_a_band_spans_the_seeds_that_reach_each_step():
    seeds = [(np.array([0, 10, 20]), np.array([0, 4, 8])), (np.array([0, 5]), np.array([2, 6]))]
    expected = [[0, 5, 10, 20], [1, 4, 4, 8], [0, 2, 4, 8], [2, 6, 4, 8]]
    np.testing.assert_allclose(band(seeds), expected)
