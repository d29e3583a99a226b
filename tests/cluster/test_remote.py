"""A cluster of our own nodes on loopback. scripts/container-check has one in containers."""

import json
import resource
import secrets
import shutil
import signal
import subprocess
import sys

import pytest

from harness.processes import keeper
from tests.support import (
    USERS_ENVIRONMENT,
    awkward_python,
    case,
    command,
    free_port,
    harness,
    write,
)
from tests.training.test_runs import SMALL, processes_in

pytestmark = pytest.mark.ray
ENV = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "HARNESS_GPU": "none"}


def name_of(pid):
    return subprocess.getoutput(f"cat /proc/{pid}/comm")


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("head")
    line = command("node", "--port", port, "--cpus", 3, python=awkward_python(folder))
    line = ["prlimit", "--nofile=1024:", *line]  # As in a usual login.
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=USERS_ENVIRONMENT | ENV, cwd=folder
    ) as child:
        try:
            assert "is up, with 3 CPUs and 0 GPUs" in child.stdout.readline()
            (raylet,) = (p for p in keeper.descendants([child.pid]) if name_of(p) == "raylet")
            soft, hard = resource.prlimit(raylet, resource.RLIMIT_NOFILE)
            assert soft == min(hard, 65536)
            yield f"127.0.0.1:{port}"
        finally:
            child.send_signal(signal.SIGTERM)
        assert child.wait(60) == 0
    assert not processes_in(folder)


def check(address, *settings, env=ENV):
    sets = (part for each in settings for part in ("--set", each))
    result = harness("check", "--json", "--set", f"resources.address={address}", *sets, env=env)
    return result.returncode, json.loads(result.stdout)


def test_a_run_joins_plans_from_the_nodes_and_ships_its_code(head, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tasks import Steady\n"
        "class Mine(Steady):\n"
        "    def step(self, actions):\n"
        "        info = {'shipped': 'runtime_resources' in __spec__.origin}\n"
        "        if 'runtime_resources' in __spec__.origin: open('late.txt').close()\n"
        "        return *super().step(actions)[:4], {'a_0': info}\n"
    )
    shutil.copy(case("tasks.py"), tmp_path)
    (tmp_path / "late.txt").write_text("1")
    settings = SMALL | {"env": {"source": "mine.py:Mine"}, "stop": {"iterations": 2}}
    settings["resources"] = {"address": head, "env_runners": 2}
    result = harness(
        "train",
        write(tmp_path, settings),
        "--out",
        tmp_path / "run",
        env=ENV,
        cores=1,
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert "127.0.0.1: 3 CPUs, 0 GPUs" in result.stdout
    row = json.loads((tmp_path / "run/tune/trial_000/result.json").read_text().splitlines()[-1])
    assert (row["info"], row["live_runners"], row["return_mean"]) == ({"shipped": 1}, 2, 16)
    assert (tmp_path / "run/source/late.txt").read_text() == "1"


def test_what_the_cluster_lacks_is_refused_unless_it_can_grow(head):
    status, document = check(head, "resources.env_runners=9")
    assert status == 3 and "there are 3" in document["error"]
    program = f"""
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
group = NodeGroupConfig(name="large", resources={{"CPU": 8}}, max_count=2)
GcsClient(address={head!r}).report_cluster_config(ClusterConfig(node_group_configs=[group]).SerializeToString())"""
    subprocess.run(
        [sys.executable, "-c", program],
        env=USERS_ENVIRONMENT | ENV | {"RAY_AUTH_MODE": "token"},
        check=True,
    )
    status, document = check(head, "resources.env_runners=9")
    assert (status, document["plan"]["num_cpus"]) == (0, 16)


def test_another_machines_node_is_not_taken_for_ours_because_its_socket_path_exists(head):
    elsewhere = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*elsewhere, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a process namespace")
    result = subprocess.run(
        [*elsewhere, *command("check", "--set", f"resources.address={head}")],
        capture_output=True,
        text=True,
        env=USERS_ENVIRONMENT | ENV,
        timeout=200,
    )
    assert result.returncode == 3 and "This machine is no node" in result.stderr


def test_a_wrong_token_a_dead_address_and_no_token_each_get_their_own_error(head):
    status, document = check(head, env=ENV | {"RAY_AUTH_TOKEN": "f" * 32})
    assert status == 3 and "set RAY_AUTH_TOKEN" in document["error"]
    status, document = check(f"127.0.0.1:{free_port()}")
    assert status == 3 and "No Ray cluster answers" in document["error"]
    result = harness("node", env={"RAY_AUTH_TOKEN": ""})
    assert result.returncode == 2 and "needs a token" in result.stderr
