import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import ConfigError
from harness.runs.directory import RunDirectory
from harness.training.preflight import tracking
from harness.training.tune.trackers import trackers
from tests.support import experiment, free_port, harness, write
from tests.training.test_runs import SMALL


class RefusesEveryKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"errors": [{"message": "user is not logged in"}]}).encode()
        self.send_response(401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.ray
def test_a_wandb_key_that_is_refused_warns_once_and_stops_nothing(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusesEveryKey) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "HOME": str(tmp_path)}
        env |= {"WANDB_API_KEY": "a" * 40, "WANDB_MODE": "online"}
        settings = {"env": {"source": "CartPole-v1"}, "stop": {"iterations": 2}}
        file = write(tmp_path, SMALL | settings | {"tracking": {"wandb": True}})
        result = harness("train", file, "--out", tmp_path / "run", env=env)
        server.shutdown()
    (warning,) = (line for line in result.stdout.splitlines() if "tracking.wandb failed" in line)
    assert result.returncode == 0 and "not logged in" in warning, warning


def test_a_tracker_that_fails_warns_once_and_stops_nothing(tmp_path, monkeypatch):
    uri = f"http://127.0.0.1:{free_port()}"
    settings = experiment(tracking={"mlflow": {"uri": uri}})
    for name, value in tracking.environment(settings).items():
        monkeypatch.setenv(name, "0" if "RETRIES" in name else value)
    words = []
    (tracker,) = trackers(settings, RunDirectory(tmp_path), words.append)
    tracker.setup()
    tracker.log_trial_result(0, "trial", {"timesteps_total": 1})
    assert [word.startswith("Warning: tracking.mlflow failed") for word in words] == [True]


def test_online_wandb_with_no_key_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    for name in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="has no key"):
        tracking.check(experiment(tracking={"wandb": True}))
