"""A private Ray, watched inside a network namespace that has only loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import USERS_ENVIRONMENT, case, write

NAMESPACE = ["unshare", "--user", "--map-root-user", "--net"]


def watch(home, code):
    if subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    watcher = [sys.executable, Path(__file__).with_name("watched.py")]
    result = subprocess.run(
        [*NAMESPACE, *watcher, sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=USERS_ENVIRONMENT | {"HOME": str(home)},
        timeout=400,
    )
    report = json.loads(result.stdout)
    assert report["status"] == 0, result.stderr
    return report


def test_the_watcher_sees_requests_and_listeners(tmp_path):
    code = """
import contextlib, socket, time, urllib.request
server = socket.create_server(("0.0.0.0", 0))
with contextlib.suppress(OSError):
    urllib.request.urlopen("http://mock.test/")
with contextlib.suppress(OSError):
    socket.create_connection(("192.0.2.1", 80))
time.sleep(0.5)
"""
    report = watch(tmp_path, code)
    assert report["requests"] == ["GET http://mock.test/ HTTP/1.1"]
    assert "0.0.0.0" in report["addresses"]
    assert report["unroutable"] > 0


@pytest.mark.ray
def test_a_run_listens_on_loopback_and_makes_no_outside_request(tmp_path, framework):
    settings = {
        "framework": framework,
        "env": {"source": case("tasks.py:Steady")},
        "training": {"train_batch_size": 40, "num_epochs": 1},
        "resources": {"gpu": "none", "env_runners": 1},
        "stop": {"iterations": 2},
    }
    home = tmp_path / "home"
    home.mkdir()
    # Ray is imported first, as a user's script may do, so it has read its defaults already.
    code = f"""
import ray, harness
run = harness.train({str(write(tmp_path, settings))!r}, out={str(tmp_path / "run")!r})
assert run.summary["trials"][0]["env_steps"] == 80
"""
    report = watch(home, code)
    assert (report["requests"], report["unroutable"]) == ([], 0)
    assert set(report["addresses"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert report["most_listeners"] > 4
    assert not {".ray", "ray_results"} & {path.name for path in home.iterdir()}


def test_the_cluster_refuses_a_client_without_its_token(shared_ray, tmp_path):
    import ray

    address = ray.get_runtime_context().gcs_address
    code = f"""
from ray._raylet import GcsClient
GcsClient(address={address!r}).internal_kv_put(b"key", b"value", True, None, timeout=5)
"""
    env = USERS_ENVIRONMENT | {
        "HOME": str(tmp_path),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "wrong",
    }
    env["RAY_py_gcs_connect_timeout_s"] = "2"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=120
    )
    assert result.returncode != 0
    assert "uthentic" in result.stderr + result.stdout
