import pytest

from harness import ConfigError
from harness.runs.directory import RunDirectory
from harness.training.preflight import tracking
from harness.training.tune.trackers import trackers
from tests.support import experiment, free_port


def test_a_tracker_that_fails_warns_once_and_stops_nothing(tmp_path, monkeypatch):
    uri = f"http://127.0.0.1:{free_port()}"
    settings = experiment(tracking={"mlflow": {"uri": uri}})
    for name, value in tracking.environment(settings).items():
        monkeypatch.setenv(name, "0" if "RETRIES" in name else value)
    messages = []
    (tracker,) = trackers(settings, RunDirectory(tmp_path), messages.append)
    tracker.setup()
    tracker.log_trial_result(0, "trial", {"timesteps_total": 1})
    assert [message.startswith("Warning: tracking.mlflow failed") for message in messages] == [True]


def test_online_wandb_with_no_key_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="has no key"):
        tracking.check(experiment(tracking={"wandb": True}))
