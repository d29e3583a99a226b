"""The process that holds the rounds. It runs no user code, and forks the workers that do.

Its arguments are the descriptor of its connection, and a framework to import while it waits.
"""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import scipy.special  # noqa: F401  It is imported now, while no time limit is running.

from harness import backends
from harness.errors import HarnessError
from harness.inference.final import picking
from harness.inference.final.pool import Pool
from harness.inference.final.rounds import FAILED, Outcome, Request, Rounds


def main(connection: Connection, framework: str) -> None:
    import onnxruntime  # noqa: F401

    if framework:
        backends.preload(framework)
    request: Request = connection.recv()
    pool = Pool(request.workers, request.patience, lambda *shown: connection.send(shown))
    threading.Thread(target=_end_with, args=[connection], daemon=True).start()
    try:
        (rounds := Rounds(request, pool)).prepare()
        rounds.score(picking.pick(rounds))
        outcome = rounds.finish()
    except HarnessError as error:
        outcome = Outcome(warnings=[f"{FAILED}. {error}"])
    connection.send(outcome)
    _end_with(connection)


def _end_with(connection: Connection) -> None:
    """End with the command, even if that is killed. The workers' keepers then end the rest."""
    connection.poll(None)
    os._exit(0)


with suppress(EOFError):
    main(Connection(int(sys.argv[1])), sys.argv[2])
