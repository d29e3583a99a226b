"""Simulators that exit, crash, hang, start processes or keep global state."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Box, Discrete

ENDS = {
    "exit": lambda: ctypes.CDLL(None).exit(0),
    "late exit": lambda: (time.sleep(1), ENDS["exit"]()),
    "os._exit": lambda: os._exit(0),
    "sys.exit": lambda: sys.exit(0),
    "abort": os.abort,
    "segfault": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(600),
}
SETTINGS = {}


def role():
    program = Path("/proc/self/cmdline").read_text()
    return "ray" if program.startswith("ray::") else "final" if ".final" in program else "command"


class Plain(Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay, True, False, {}


class Global(Plain):
    """The first copy in a process decides what all of them pay."""

    def __init__(self, pay):
        self.pay = float(SETTINGS.setdefault("pay", pay))


class Settled(Plain):
    """Keeps its settings in the process's variables, and moves into a folder of its own."""

    def __init__(self, pay):
        self.pay = float(os.environ.setdefault("SIMULATOR_PAY", str(pay)))
        if SETTINGS.get("moved") != os.getpid():
            SETTINGS["moved"] = os.getpid()
            os.chdir("home")


class Diverges(Global):
    def step(self, action):
        if 0.65 < self.pay < 0.75:
            print("diverged", file=sys.stderr, flush=True)
            ENDS["exit"]()
        return super().step(action)


class Traced(Plain):
    """Notes each step in a file of Python's and in one of C's, and closes neither."""

    def __init__(self, folder):
        self.libc, path = ctypes.CDLL(None), f"{folder}/{role()}"
        self.libc.fopen.restype = ctypes.c_void_p
        self.native = ctypes.c_void_p(self.libc.fopen(f"{path}.c".encode(), b"a"))
        self.file = SETTINGS[id(self)] = open(f"{path}.python", "a")  # noqa: SIM115

    def step(self, action):
        self.file.write(".")
        self.libc.fputs(b".", self.native)
        return super().step(action)


class Ends(Plain):
    def __init__(self, how, when="step", where="command", after=0, once=None):
        self.how, self.when, self.where, self.after, self.once = how, when, where, after, once
        self.reach("construction")

    def reach(self, place):
        if (place, role()) != (self.when, self.where) or (self.once and os.path.exists(self.once)):
            return
        if (self.__dict__.setdefault("count", 0)) < self.after:
            self.count += 1
            return
        if self.once:
            Path(self.once).touch()
        print("licence server not found", file=sys.stderr, flush=True)
        ENDS[self.how]()  # The line.

    def reset(self, **options):
        self.reach("reset")
        return super().reset(**options)

    def step(self, action):
        self.reach("step")
        return super().step(action)

    def close(self):
        self.reach("close")


class Parent(Plain):
    """Starts a process of each kind, notes their ids in the folder, and never ends them."""

    def __init__(self, folder, hangs=False):
        self.hangs = hangs
        if SETTINGS.get("parent") == os.getpid():
            return
        SETTINGS["parent"] = os.getpid()
        (helper := multiprocessing.Process(target=time.sleep, args=[600])).start()
        if not (forked := os.fork()):
            time.sleep(600)
            os._exit(0)
        orphan = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
        stubborn = subprocess.Popen(
            ["sleep", "600"],
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
        )
        for pid in (helper.pid, forked, int(orphan), stubborn.pid):
            Path(folder, f"{role()}-{pid}").touch()

    def step(self, action):
        time.sleep(600 * self.hangs)
        return super().step(action)
