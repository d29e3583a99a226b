"""A program that makes a private Ray's workers by forking, which spares each one its imports.

Usage: fork_server.py LISTENER PARENT MODULE... It imports the modules, runs no user code and never
starts CUDA, so every worker is as new. setup_worker.py asks for one at the listening socket.
"""

import atexit
import gc
import importlib
import inspect
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from harness.cluster import ray_patches
from harness.processes import keeper, last_words


def serve(listener: socket.socket, parent: int, modules: Sequence[str]) -> None:
    _preload(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(0.2)
    while os.getppid() == parent:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        with connection, connection.makefile("rb") as reader:
            _, streams, _, _ = socket.recv_fds(connection, 1, 2)
            request = reader.read()
        if request and not keeper.fork():
            listener.close()
            _work(streams, *json.loads(request))
        for stream in streams:
            os.close(stream)


def _preload(modules: Sequence[str]) -> None:
    # OpenMP reads this as it is loaded. Ray gives a runner one thread, and a learner sets its own.
    threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = threads or "1"
    gc.disable()
    for module in (*ray_patches.WORKER_IMPORTS, *modules):
        with suppress(Exception):  # A trial will meet the error again, and report it.
            importlib.import_module(module)
    inspect.stack()  # Each of RLlib's connectors calls this, which first indexes all modules.
    gc.freeze()  # Or a collection in a worker would copy every page.
    gc.enable()
    if not threads:
        del os.environ["OMP_NUM_THREADS"]


def _work(streams: list[int], arguments: list[str], variables: dict[str, str]) -> NoReturn:
    """Become the worker that Ray has asked for."""
    code = 1
    try:
        os.setsid()  # Ray kills a worker's whole process group.
        for number, stream in enumerate(streams, 1):
            os.dup2(stream, number)
            os.close(stream)
        with suppress(OSError):  # As for Ray's own workers: these go first if memory runs out.
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.environ.update(variables)
        np.random.seed()
        ray_patches.run_worker(arguments)
        code = 0
    except SystemExit as ending:
        code = int(bool(ending.code))
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        last_words.exit_quietly(code)  # To unload a framework in good order takes a second.


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
