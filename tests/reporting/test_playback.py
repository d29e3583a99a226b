import io

import pytest
from PIL import Image

from harness import report
from harness.reporting.playback import Playback
from harness.runs import atomic
from harness.runs.summary import Summary
from tests.reporting.runs import Page

ENV = """
import os
import time

import gymnasium
import numpy as np


class Guess(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"success": action == 0, "ended": True} if self.steps == 2 else {}
        return np.zeros(1, np.float32), self.prize * (action == 0), self.steps == 2, False, info

    def render(self):
        if (how := os.environ.get("RENDER")) == "crash":
            os._exit(7)
        time.sleep(1000 * (how == "hang"))
        return None if how else np.full((600, 800, 3), 100 * self.steps, np.uint8)
"""


@pytest.fixture
def run(build, save, tmp_path):
    (tmp_path / "guess.py").write_text(ENV)
    trainer = build(
        {
            "env": {"source": "guess.py:Guess"},
            "training": {"train_batch_size": 200, "num_epochs": 1},
            "evaluation": {"args": {"prize": 10}, "every": 1, "episodes": 2},
            "score": "return_mean",
        }
    )
    result = trainer.step().row()
    summary = Summary.read((run := save(trainer)) / "summary.json")
    summary.trials[0].score, summary.trials[0].score_metric = result["score"], "return_mean"
    atomic.replace(run / "summary.json", atomic.as_json(summary.to_json()))
    return run


def test_a_report_measures_a_random_policy_and_films_the_best_once(run, monkeypatch):
    assert report(run)["environments"][0]["random"] is None
    written, playback = report(run, play=True), Playback.read(run)
    expected = {"score": 0.5, "info/success": 0.25, "evaluation/score": 5, "episode_len_mean": 2}
    for name, value in expected.items():
        mean, error = playback.random[name]
        assert abs(mean - value) <= 3 * error < 0.6 * value, name
    assert playback.random["info/ended"][0] == 1 and playback.random["info/ended"][1] > 0
    assert written["ranking"][0]["caveats"][0] == "not clearly better than a random policy"
    video = Image.open(io.BytesIO(playback.video))
    assert (video.size, video.n_frames) == ((400, 300), 60)
    assert "img" in Page(run / "report.html").tags
    monkeypatch.setenv("RENDER", "crash")
    assert report(run, play=True) == written


def test_a_report_says_why_it_has_no_film(run, cli, monkeypatch):
    monkeypatch.setenv("RENDER", "crash")
    written = report(run, play=True)
    assert "exited, with code 7" in written["warnings"][0]
    result = cli("report", run, "--play")
    assert result.returncode == 1 and "in render" in result.stderr
    assert written["environments"][0]["random"] is not None
    with monkeypatch.context() as patch:
        patch.setenv("RENDER", "hang")
        patch.setattr("harness.reporting.playback.TIME_LIMIT", 1)
        assert "was stopped after 1 s" in report(run, play=True)["warnings"][0]
    monkeypatch.setenv("RENDER", "nothing")
    assert not report(run, play=True)["warnings"]
    assert "render() gives no RGB array" in Page(run / "report.html").text
