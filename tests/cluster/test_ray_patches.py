"""The private names that we use still exist in Ray, and only the intended files use them.

Whole runs test what the patches are for.
"""

import ast
import importlib
import inspect
import signal
import subprocess
import sys

import pytest

from harness.cluster import ray_patches
from tests.support import ROOT


def locate(reference):
    module, _, path = reference.partition(":")
    owner, (*parents, name) = importlib.import_module(module), path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, name


def test_a_patch_is_undone_after_an_interruption():
    owner, name = locate("ray._private.node:Node.start_api_server")
    stock = getattr(owner, name)
    with pytest.raises(KeyboardInterrupt), ray_patches.starting_a_node():  # noqa: PT012
        assert getattr(owner, name) is not stock
        raise KeyboardInterrupt
    assert getattr(owner, name) is stock


def test_a_patch_of_a_name_that_ray_has_dropped_fails(monkeypatch):
    monkeypatch.delattr(*locate("ray._private.node:Node.start_api_server"))
    with pytest.raises(AttributeError, match="start_api_server"), ray_patches.starting_a_node():
        pass


@pytest.mark.parametrize(
    ("reference", "parameters"),
    [
        ("ray._private.parameter:RayParams", {"node_ip_address", "gcs_server_port", "node_name"}),
        ("ray._private.node:Node", {"head", "shutdown_at_exit", "spawn_reaper"}),
        ("ray._private.runtime_env.context:RuntimeEnvContext.exec_worker", {"passthrough_args"}),
        ("ray._private.state:state.get_cluster_config", set()),
        ("ray._private.services:find_node_ids", set()),
        ("ray.tune.execution.tune_controller:TuneController._schedule_trial_train", {"trial"}),
    ],
)
def test_the_private_functions_that_we_call_exist(reference, parameters):
    assert parameters <= inspect.signature(getattr(*locate(reference))).parameters.keys()


@pytest.mark.parametrize(("is_private", "blocked"), [(False, "False"), (True, "True")])
def test_a_daemon_has_its_own_session_and_a_private_one_blocks_sighup_and_sigterm(
    is_private, blocked
):
    from ray._private import services

    code = "import os, signal\n"
    code += "print(os.getsid(0) == os.getpid(), {1, 15} <= signal.pthread_sigmask(0, []))"
    with (
        ray_patches.starting_a_node(is_private=is_private),
        services.ConsolePopen([sys.executable, "-c", code], stdout=subprocess.PIPE) as daemon,
    ):
        assert daemon.stdout.read().decode().split() == ["True", blocked]
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_the_address_auto_is_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1234")
    assert ray_patches.default_address() == "127.0.0.1:1234"


def test_the_running_node_is_found_with_and_without_joining(shared_ray):
    node = ray_patches.current_node()
    (listed,) = ray_patches.list_nodes(node.gcs_address, timeout=10)
    assert listed.node_id.hex() == node.node_id
    assert node.node_id in ray_patches.local_node_ids()
    assert ray_patches.autoscaler_node_groups() == []


def forbidden_names(code):
    """The names of unittest.mock and of Ray's private parts that the code imports or spells out."""
    nodes, names, imported = list(ast.walk(ast.parse(code))), [], {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + each.name for each in node.names]
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names += [node.value] * (" " not in node.value)  # It may go to import_module.
    for node in (each for each in nodes if isinstance(each, ast.Attribute)):
        first, _, rest = ast.unparse(node).partition(".")
        names.append(f"{imported.get(first)}.{rest}")

    def is_forbidden(name):
        first, *rest = name.split(".")
        is_private = any(part.startswith("_") and not part.endswith("__") for part in rest)
        return name.startswith("unittest.mock") or (first == "ray" and is_private)

    return sorted(set(filter(is_forbidden, names)))


@pytest.mark.parametrize(
    "code",
    [
        "from unittest import mock",
        "from unittest.mock import patch",
        "import ray._raylet",
        "def late():\n    from ray.air._internal import usage",
        "from ray.tune.schedulers.pbt import _explore",
        "from ray.tune.schedulers import pbt\npbt._explore()",
        "import_module('ray._private.state')",
    ],
)
def test_the_search_for_private_names_finds_each_kind(code):
    assert forbidden_names(code)


def test_no_other_file_uses_mock_or_a_private_name_of_ray():
    allowed = (
        ROOT / "harness/cluster/ray_patches.py",
        ROOT / "harness/rllib",
        ROOT / "harness/runners",
    )
    files = [f for f in ROOT.glob("harness/**/*.py") if not any(map(f.is_relative_to, allowed))]
    found = {str(file.relative_to(ROOT)): forbidden_names(file.read_text()) for file in files}
    assert len(found) > 100
    assert {file: names for file, names in found.items() if names} == {}
