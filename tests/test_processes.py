"""A simulator that ends its process is heard, and leaves no process behind."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from harness import ConfigError, processes
from harness.processes import keeper
from tests.support import USERS_ENVIRONMENT, case, command, harness, write


def simulator(name, **args):
    return {"env": {"source": case(f"simulator.py:{name}"), "args": args}}


def is_heard(text):
    return "licence server not found" in text and "ENDS[self.how]()  # The line." in text


def started_in(folder, role=""):
    return [int(each.name.rpartition("-")[2]) for each in folder.glob(f"{role}*-[0-9]*")]


def living(pids):
    return [pid for pid in pids if keeper.status_of(pid)[:1] not in ([], [b"Z"])]


@pytest.mark.parametrize(
    ("how", "when", "cause"),
    [
        ("exit", "step", "exited, with code 0"),
        ("os._exit", "construction", "exited, with code 0"),
        ("sys.exit", "reset", "SystemExit: 0"),
        ("abort", "close", "crashed (Aborted)"),
        ("segfault", "step", "crashed (Segmentation fault)"),
    ],
)
def test_a_simulator_that_ends_the_command_is_heard(tmp_path, how, when, cause):
    result = harness("check", write(tmp_path, simulator("Ends", how=how, when=when)), "--json")
    assert result.returncode != 0
    assert is_heard(result.stderr) and cause in result.stderr
    assert is_heard(json.loads(result.stdout)["error"])


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_of_a_simulator_outlives_the_command(tmp_path, number):
    file = write(tmp_path, simulator("Parent", folder=str(tmp_path), hangs=bool(number)))
    line = ["env", "--default-signal=INT", *command("check", file)]
    with subprocess.Popen(line, env=USERS_ENVIRONMENT, stdout=subprocess.PIPE) as child:
        while len(started_in(tmp_path)) < 4:
            assert child.poll() is None
            time.sleep(0.05)
        if number:
            child.send_signal(number)
        child.communicate(timeout=60)  # The keeper has the pipe open until it is done.
    assert child.returncode == {None: 0, signal.SIGKILL: -9}.get(number, 128 + (number or 0))
    assert not living(started_in(tmp_path))


def test_a_users_program_can_exit_after_a_simulator_has_left_a_child(tmp_path):
    (tmp_path / "sim.py").write_text("""
import multiprocessing, time
from gymnasium.envs.classic_control import CartPoleEnv
def make():
    multiprocessing.Process(target=time.sleep, args=[600]).start()
    return CartPoleEnv()
""")
    file = write(tmp_path, {"env": {"source": "sim.py:make"}})
    program = [sys.executable, "-c", f"import harness; harness.check({str(file)!r})"]
    assert subprocess.run(program, capture_output=True, timeout=60).returncode == 0


def test_an_isolated_call_changes_nothing_here_and_its_exit_is_an_error():
    seen = []
    assert processes.isolated(lambda: seen.append(1) or len(seen)) == 1 and not seen
    assert not living([processes.isolated(lambda: os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600"))])
    with pytest.raises(ConfigError, match=r"(?s)exited, with code 7.*test_processes\.py"):
        processes.isolated(lambda: ctypes.CDLL(None).exit(7))


def test_control_characters_do_not_reach_the_terminal(cli, tmp_path):
    (tmp_path / "loud.py").write_text("print('\\x1b]0;x\\x07')\nraise ValueError('a \\x1b[2J map')")
    broken = cli("check", write(tmp_path, {"env": {"source": "loud.py:Env"}}))
    named = cli("check", write(tmp_path, simulator("Plain") | {"name": "x\x1b[31mRED"}))
    assert "a [2J map" in broken.stderr and "xRED" in named.stdout
    assert not {"\x1b", "\x07"} & set(broken.stderr + named.stdout)
