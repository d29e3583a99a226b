import sqlite3

import pytest

from harness import ConfigError
from harness.checks import tracking
from harness.runs.directory import RunDirectory
from harness.training.tune.trackers import trackers
from tests.support import experiment, free_port


class Trial:
    def __init__(self):
        self.config = {"trial": {"id": "trial_000", "env.args.gain (dB)": 3}}


def test_mlflow_gets_every_metric_whatever_its_name(tmp_path, monkeypatch):
    settings, messages = experiment(tracking={"mlflow": True}), []
    for name, value in tracking.environment(settings).items():
        monkeypatch.setenv(name, value)
    names = ["delay (ms)", "delay [ms]", "a//b", "a/../b", "a/./b/", "..", "", "x" * 300, "loss%"]
    (tracker,) = trackers(settings, RunDirectory(tmp_path), messages.append)
    tracker.setup()
    tracker.log_trial_start(trial := Trial())
    info = {name: value for value, name in enumerate(names)}
    tracker.log_trial_result(0, trial, {"info": info, "score": None, "timesteps_total": 99})
    tracker.log_trial_end(trial)
    tracker.on_experiment_end([trial])
    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        metrics = dict(store.execute("select key, value from metrics where step = 99"))
        params = dict(store.execute("select key, value from params"))
    assert sorted(metrics.values()) == [*range(len(names)), 99] and metrics["info/delay _ms_"] == 0
    assert params["trial/env.args.gain _dB_"] == "3" and not [m for m in messages if "failed" in m]


def test_a_tracker_that_fails_warns_once_and_stops_nothing(tmp_path, monkeypatch):
    uri = f"http://127.0.0.1:{free_port()}"
    settings = experiment(tracking={"mlflow": {"uri": uri}})
    for name, value in tracking.environment(settings).items():
        monkeypatch.setenv(name, "0" if "RETRIES" in name else value)
    messages = []
    (tracker,) = trackers(settings, RunDirectory(tmp_path), messages.append)
    tracker.setup()
    tracker.log_trial_start(trial := Trial())
    tracker.log_trial_result(0, trial, {"timesteps_total": 1})
    tracker.on_experiment_end([trial])
    assert [message.startswith("Warning: tracking.mlflow failed") for message in messages] == [True]


def test_online_wandb_with_no_key_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="has no key"):
        tracking.check(experiment(tracking={"wandb": True}))
