"""A program that gives the tests' Ray its workers by forking, which saves each one's imports.

Usage: fork_server.py FRAMEWORK serves at the socket in FORK_SERVER. Ray runs this file in place of
its own worker program, and it then has the server start that, and waits for it to end.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import socketserver
import sys
from contextlib import suppress

ADDRESS = os.environ["FORK_SERVER"]
TESTS = os.getppid()


class Worker(socketserver.BaseRequestHandler):
    def handle(self):
        from harness.cluster import ray_patches

        os.setsid()  # Ray kills a worker's whole process group.
        message, streams, _, _ = socket.recv_fds(self.request, 1 << 20, 2)
        sys.argv[1:], variables = json.loads(message)
        for number, stream in enumerate(streams, 1):
            os.dup2(stream, number)
        os.environ.update(variables)
        with suppress(FileNotFoundError), open(f"{ADDRESS}.json") as of_the_command:
            os.environ.update(json.load(of_the_command))
        os.chdir(f"/proc/{TESTS}/cwd")  # As in a Ray that the command has started itself.
        ray_patches.reload_environment()
        runpy.run_module("ray._private.workers.default_worker", run_name="__main__")


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 64

    def service_actions(self):
        super().service_actions()
        if os.getppid() != TESTS:
            os._exit(0)


def serve(framework):
    with Server(ADDRESS, Worker) as server:
        gc.disable()
        for module in ("training.tune.trainable", f"backends.rllib.{framework}.algorithm"):
            importlib.import_module(f"harness.{module}")
        gc.freeze()
        gc.enable()
        server.serve_forever()


def run_worker():
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(ADDRESS)
        socket.send_fds(server, [json.dumps([sys.argv[1:], dict(os.environ)]).encode()], [1, 2])
        server.recv(1)


if __name__ == "__main__":
    run_worker() if sys.argv[1].startswith("--") else serve(sys.argv[1])
