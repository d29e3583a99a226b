"""The program that Ray runs for each worker, in place of its own two.

It has a fork server start the worker. Where there is none, as on a cluster's node, it becomes the
worker's keeper. For a worker with a runtime environment, Ray first runs it as the launcher, which
Ray recognises by this file name. It does not import harness, which would slow down every start.
"""

import json
import os
import runpy
import socket
import sys

FORK_SERVER = "HARNESS_FORK_SERVER"
"""The variable with the path of a private Ray's fork server."""
_CONTEXT, _LANGUAGE = "--serialized-runtime-env-context=", "--language="


def main(arguments: list[str]) -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    patches = os.path.join(folder, "ray_patches.py")
    if contexts := [each.removeprefix(_CONTEXT) for each in arguments if each.startswith(_CONTEXT)]:
        context = json.loads(contexts[0])
        if context["command_prefix"] or list(context["env_vars"]) != [FORK_SERVER]:
            os.environ.pop(FORK_SERVER, None)  # A fork would not be in that runtime environment.
            runpy.run_path(patches)["run_worker_launcher"]()
        # The runtime environment only chooses a fork server, as that of a runner does.
        os.environ.update(context["env_vars"])
        arguments = [each for each in arguments[1:] if not each.startswith((_CONTEXT, _LANGUAGE))]
    with socket.socket(socket.AF_UNIX) as server:
        if FORK_SERVER in os.environ and not server.connect_ex(os.environ[FORK_SERVER]):
            socket.send_fds(server, [b"+"], [1, 2])
            server.sendall(json.dumps([arguments, dict(os.environ)]).encode())
            return
    keeper = runpy.run_path(os.path.join(folder, "../processes/keeper.py"))
    if (code := keeper["keep"](os.getppid())) is not None:
        sys.exit(code)
    os.setsid()  # Ray kills a worker's whole process group.
    runpy.run_path(patches)["run_worker"](arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
