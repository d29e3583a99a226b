"""Measures `harness serve`: each client is a process that asks again as soon as it is answered.

Usage: serving.py RUN_OR_EXPORT OBSERVATIONS_JSON [CLIENTS]
"""

import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import time
from typing import Any

from harness.client import PolicyClient

WARM_UP, SECONDS = 3, 15


def ask(port: int, observations: Any, start: float) -> list[float]:
    client, latencies = PolicyClient(f"127.0.0.1:{port}"), []
    episode = client.start_episode()
    while (asked := time.monotonic()) < start + SECONDS:
        client.get_action(episode, observations)
        if asked >= start:
            latencies.append(time.monotonic() - asked)
    return latencies


def main(source: str, observations: str, clients: str = "32") -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    line = [sys.executable, "-m", "harness", "serve", source, "--port", str(port)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout and any("Serving" in on_message for on_message in server.stdout)
            with multiprocessing.Pool(int(clients)) as pool:
                spec = port, json.loads(observations), time.monotonic() + WARM_UP
                answers = pool.starmap(ask, [spec] * int(clients), chunksize=1)
        finally:
            server.terminate()
    latencies = [1000 * each for client in answers for each in client]
    cuts = statistics.quantiles(latencies, n=100)
    rate = len(latencies) / SECONDS
    print(f"{rate:,.0f} requests a second; median {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
