"""A simulator that ends its process is heard, and leaves no process behind."""

import ctypes
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from harness import ConfigError, api, processes
from harness.processes import keeper, last_words, memory
from harness.processes.fresh import FreshProcess
from tests.support import USERS_ENVIRONMENT, case, command, harness, write


@pytest.fixture
def users_program(monkeypatch):
    monkeypatch.setattr(last_words, "is_heard", False)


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


def test_a_python_function_raises_the_last_words_of_a_simulator(users_program, tmp_path, capsys):
    with pytest.raises(ConfigError, match="exited, with code 0") as raised:
        api.check(write(tmp_path, simulator("Ends", how="exit")))
    assert is_heard(str(raised.value)) and "licence server" in capsys.readouterr().err


def test_a_python_function_leaves_no_child_of_a_simulator(users_program, tmp_path):
    described = api.check(write(tmp_path, simulator("Parent", folder=str(tmp_path))))
    assert described["algorithm"] == "PPO"
    assert len(started_in(tmp_path)) >= 4 and not living(started_in(tmp_path))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_child_of_a_simulator_outlives_a_users_program(tmp_path, number):
    file = write(tmp_path, simulator("Parent", folder=str(tmp_path), hangs=True))
    program = (
        f"import harness\ntry: harness.check({str(file)!r})\nexcept KeyboardInterrupt: exit(5)"
    )
    with subprocess.Popen([sys.executable, "-c", program], env=USERS_ENVIRONMENT) as child:
        while len(started_in(tmp_path)) < 4:
            assert child.poll() is None
            time.sleep(0.05)
        child.send_signal(number)
    keeper.wait_for(started_in(tmp_path))
    assert child.returncode == (5 if number == signal.SIGINT else -9)
    assert not living(started_in(tmp_path))


def test_a_fresh_process_passes_on_its_log_and_its_errors_and_is_replaced_if_it_dies(caplog):
    with FreshProcess() as process:
        process.call(logging.getLogger("harness").warning, "Careful")
        with pytest.raises(ValueError, match="invalid literal"):
            process.call(int, "x")
        with pytest.raises(ConfigError, match="Aborted"):
            process.call(os.abort)
        assert process.call(os.getpid) != os.getpid()
    assert caplog.messages == ["Careful"]


def test_an_isolated_call_writes_its_own_buffers_and_not_its_parents(tmp_path):
    def note(text):
        files.append(open(tmp_path / "trace", "a"))  # noqa: SIM115
        files[-1].write(text)

    files = []
    note("parent")
    processes.isolated(note, "fork, ")
    files[0].close()
    assert (tmp_path / "trace").read_text() == "fork, parent"


def test_an_exit_handler_that_is_cut_short_is_reported():
    program = """
import atexit, time
from harness.cli import supervisor
supervisor.last_words.EXIT_SECONDS = 0.1
supervisor.run(lambda: atexit.register(time.sleep, 600))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert result.returncode == 0 and b"An exit handler or a thread was ended" in result.stderr


def test_an_isolated_call_changes_nothing_here_and_its_exit_is_an_error():
    seen = []
    assert processes.isolated(lambda: seen.append(1) or len(seen)) == 1 and not seen
    assert not living(
        [processes.isolated(lambda: os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600"))]
    )
    with pytest.raises(ConfigError, match=r"(?s)exited, with code 7.*test_processes\.py"):
        processes.isolated(lambda: ctypes.CDLL(None).exit(7))


def test_control_characters_do_not_reach_the_terminal(cli, tmp_path):
    (tmp_path / "loud.py").write_text("print('\\x1b]0;x\\x07')\nraise ValueError('a \\x1b[2J map')")
    broken = cli("check", write(tmp_path, {"env": {"source": "loud.py:Env"}}))
    named = cli("check", write(tmp_path, simulator("Plain") | {"name": "x\x1b[31mRED"}))
    assert "a [2J map" in broken.stderr and "xRED" in named.stdout
    assert not {"\x1b", "\x07"} & set(broken.stderr + named.stdout)


def test_a_large_array_takes_the_pages_of_one_that_was_freed():
    def page_faults():
        memory.reuse_freed_memory()
        counts = []
        for _ in range(3):
            np.ones(64 << 20, np.uint8)
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        return counts[2] - counts[1]

    assert processes.isolated(page_faults) < 16  # Fresh memory has 32 pages even if they are huge.
