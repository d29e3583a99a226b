"""The sparkline in the live line."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from harness import check
from harness.cli.display import Display, Trend
from harness.runs.directory import RunDirectory
from harness.runs.summary import TrialSummary
from tests.support import made_up_result


def drawn(scores, **others):
    trend = Trend()
    for score in scores:
        trend.add(made_up_result(score=float(score), **others))
    return trend


@pytest.mark.parametrize("count", [8, 5000])
@pytest.mark.parametrize("known", [{"score_sem": 30.0}, {}])
def test_a_real_rise_fills_the_height_and_noise_does_not(count, known):
    noise = np.random.default_rng(0).normal(0, 30, count)
    assert set(str(drawn(-1200 + noise, **known))) <= set("▃▄▅▆")
    rising = str(drawn(np.linspace(-1200, -150, count) + noise, **known))
    assert (rising[0], rising[-1], len(rising)) == ("▁", "█", min(count, 10))
    assert list(rising) == sorted(rising)


@pytest.mark.parametrize("value", [0, 0.1, -1e9])
def test_a_constant_is_flat(value):
    assert str(drawn([value] * 37)) == "▄" * 10


def test_it_needs_three_new_scores_from_the_latest_stage():
    trend = drawn([1, 2])
    trend.add(made_up_result(score=2, score_age=1))
    trend.add(made_up_result())
    assert not str(trend)
    trend.add(made_up_result(score=3))
    assert str(trend) == "▁▄█"
    trend.add(made_up_result(score=0, curriculum_stage=1))
    assert not str(trend)


def test_the_live_line_names_the_metric_and_draws_what_came_before_a_resume(tmp_path):
    (tmp_path / "logs").mkdir()
    screen = Console(file=io.StringIO(), width=200)
    display = Display(SimpleNamespace(out=screen, err=screen, log_to=lambda path: None))
    display.on_plan(check(overrides=["resources.gpu=none"]), tmp_path, 1)
    for iteration in (1, 2, 3):
        row = made_up_result(iteration, score=4 - iteration).row()
        RunDirectory(tmp_path).trial("trial_000").append(row)
    trial = TrialSummary("trial_000", {}, 0, "columnar", iterations=3, return_mean=5, score=1)
    trial.score_metric = "info/cost"
    display.on_trial_update(trial, 0, None)
    assert "return 5, info/cost 1 █▄▁" in screen.file.getvalue()
