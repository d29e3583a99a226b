"""The program that Ray runs for each worker, in place of its own.

It has the fork server start the worker. Where there is none, as on a cluster's node, it becomes
the worker's keeper. It does not import the harness package, which would slow down every start.
"""

import json
import os
import runpy
import socket
import sys

FORK_SERVER = "HARNESS_FORK_SERVER"
"""The variable with the path of a private Ray's fork server."""


def main() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    with socket.socket(socket.AF_UNIX) as server:
        if FORK_SERVER in os.environ and not server.connect_ex(os.environ[FORK_SERVER]):
            socket.send_fds(server, [b"+"], [1, 2])
            server.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode())
            return
    keeper = runpy.run_path(os.path.join(folder, "../processes/keeper.py"))
    if (code := keeper["keep"](os.getppid())) is not None:
        sys.exit(code)
    os.setsid()  # Ray kills a worker's whole process group.
    runpy.run_path(os.path.join(folder, "ray_patches.py"))["run_worker"](sys.argv[1:])


if __name__ == "__main__":
    main()
