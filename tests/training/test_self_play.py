"""Whole self-play runs: what is stored and reported, and what trials are compared by."""

import json
import shutil
import sqlite3

import numpy as np
import pytest

import harness
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.trial_directory import TrialDirectory, best_of, highest
from tests.games import script
from tests.support import CASES, write
from tests.training.test_resume import rows
from tests.training.test_runs import summary


@pytest.mark.ray
def test_a_sweep_is_ranked_on_its_fixed_opponents_and_goes_on_after_a_move(cli, tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copy(CASES / "games.py", project / "game.py")
    (project / "bots.py").write_text("def one(observation):\n    return 1\n")
    settings = {
        "preset": "selfplay",
        "report": {"play": False},
        "evaluation": {"final_episodes": 20},
        "resources": {"env_runners": 0, "envs_per_runner": 20},
        "env": {"source": "game.py:Higher", "normalize": True},
        "model": {"fcnet_hiddens": [8]},
        "training": {"train_batch_size": 400, "anchor_iterations": 2, "entropy_coeff": 0.05},
        "self_play": {"snapshot_every": 2, "pool": 3, "opponents": ["bots.py:one"]},
        "search": {"space": {"training.lr": {"grid": [1e-9, 0.02]}}},
        "checkpoint": {"every": 2, "keep": "all"},
        "tracking": {"mlflow": True},
        "stop": {"iterations": 8},
    }
    result = cli("train", write(project, settings), "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert "rating" in result.stdout and "Warning" not in result.stdout
    run = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(project)
    assert len(list(run.glob("tune/trial_001/checkpoint_*"))) == 4
    before = checkpoint.read(run / "tune/trial_001/checkpoint_000008").metadata["league"]

    # The trial sends each opponent once, and every later checkpoint must still hold it.
    newest = checkpoint.read(run / "tune/trial_001/checkpoint_000008").policies
    for name in before["pool"]:
        then = checkpoint.read(run / f"tune/trial_001/checkpoint_{int(name):06}").policies
        for policy, parts in newest.items():
            np.testing.assert_equal(parts[f"pool_{name}_weights"], then[policy]["weights"])

    result = cli("resume", run, "--set", "stop.iterations=9")
    assert result.returncode == 0, result.stderr
    after = checkpoint.read(run / "tune/trial_001/checkpoint_000009").metadata["league"]
    assert (after["pool"], after["history"]) == (before["pool"], before["history"])
    assert len(after["pool"]) == 3 and {"2", "4", "6", "8", "9"} < after["ratings"].keys()
    last = rows(run, "trial_001")[-1]
    assert last["self_play"]["opponents"]["bots.py:one"]["win_rate"] > 0.8

    still, learned = summary(run)["trials"]
    assert learned["score"] == last["self_play"]["rating"] > still["score"] + 100
    assert learned["common_score"] > 0.6 > abs(still["common_score"])
    ranking = harness.report(run)["ranking"]
    assert [each["iqm"] for each in ranking] == [learned["final"]["score"], still["final"]["score"]]
    assert learned["final"]["score"] > 0.3 > still["final"]["score"]
    page = (run / "report.html").read_text()
    assert page.count('<table class="matrix">') == 2 and "Wins against bots.py:one" in page
    with sqlite3.connect(run / "mlflow.db") as store:
        assert store.execute("select * from metrics where key like '%one/win_rate'").fetchone()
    result = cli("evaluate", run, "--against", script("zero"), "--json")
    assert json.loads(result.stdout)["trial"] == "trial_001"


def rated(iteration, common_score, ratings, since=0):
    league = {"ratings": {"random": [0, 0]} | {str(k): [v, 1] for k, v in ratings.items()}}
    league |= {"pool": [], "rated_since": since}
    metadata = {"score": ratings[iteration], "common_score": common_score, "league": league}
    return Snapshot("torch", iteration, metadata | {"scores": {"recent": []}}, {})


def test_the_newest_fit_rates_a_trials_checkpoints_and_the_newest_is_its_best(tmp_path):
    trial = TrialDirectory(tmp_path / "tune/trial_000")
    trial.save(rated(10, 0.5, {10: 900}), "all")
    trial.save(rated(15, 0.6, {10: 500, 15: 100}), "all")
    kept = trial.save(rated(30, 0.4, {10: 300, 20: 700, 30: 400}), "all")
    assert [each.score.value for each in kept] == [300, 500, 400]
    assert (highest(kept).iteration, best_of(kept).iteration) == (15, 30)


def test_weights_that_pbt_has_replaced_do_not_get_their_donors_rating(tmp_path):
    trial = TrialDirectory(tmp_path / "tune/trial_000")
    trial.save(rated(10, 0.0, {10: 0}), "all")
    trial.save(rated(20, 0.9, {10: 900, 20: 950}).without_episodes(), "all")
    kept = trial.save(rated(30, 0.9, {10: 900, 20: 950, 30: 800}, since=20), "all")
    assert [each.score.value for each in kept] == [None, None, 800]
