"""Prints how much of the cores' time a run with no `resources` gives to its simulator.

Usage: cores.py [PART|ROW...] [PATH=VALUE...], in either framework's environment. The parts:

simulator   slow_sim.py, whose step takes a known CPU time.
declared    The same with steps that sleep, on a `harness node` that declares 16 or 32 cores.
simulators  Real ones. A step's time is that of the bare simulator with random actions, with its
            wrappers and resets, in this process. `highway` needs the package highway-env, and
            `mamujoco` gymnasium-robotics. They may be in a folder on PYTHONPATH.

Rates are by the wall clock, without the first iterations. Every run learns on the CPU, unless
`--gpu` is given.
"""

import argparse
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from timing import CORES, FRAMEWORKS, HERE, ROOT, Unfinished, is_timed, measure, parse, running

from harness import config
from harness.config.settings import installed_framework
from harness.envs import factory
from harness.envs.adapters import ALL, ArrayEnv, EnvAdapter
from harness.envs.arguments import EnvConfig
from harness.processes.memory import reuse_freed_memory

BARE_SECONDS = 2


class Row(NamedTuple):
    file: Path
    overrides: tuple[str, ...] = ()
    ms: float | None = None
    """The time of a step. None has it measured."""
    declared: int | None = None


def slow_sim(ms: float, agents: int, declared: int | None = None, *, spread: bool = False) -> Row:
    args = {"ms": ms, "agents": agents, "spread": spread, "sleep": bool(declared)}
    overrides = tuple(f"env.args.{key}={str(value).lower()}" for key, value in args.items())
    return Row(HERE / "slow_sim.yaml", overrides, ms, declared)


PARTS = {
    "simulator": {
        f"{ms}ms-{agents}-agents-{steps}": slow_sim(ms, agents, spread=steps == "uneven")
        for ms, agents in ((1, 2), (1, 16), (1, 64), (15, 2), (15, 64))
        for steps in ("even", "uneven")
    },
    "declared": {
        f"{cores}-cores-{agents}-agents": slow_sim(30, agents, cores)
        for cores in (16, 32)
        for agents in (2, 64)
    },
    "simulators": {
        "relay": Row(HERE / "relay.yaml"),
        "airnet": Row(ROOT / "configs/airnet_ppo.yaml"),
        "highway": Row(HERE / "highway.yaml"),
        "mamujoco": Row(ROOT / "configs/benchmarks/mamujoco.yaml"),
        "pistonball": Row(ROOT / "configs/pistonball.yaml"),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=FRAMEWORKS, default=installed_framework())
    parser.add_argument("--gpu", action="store_true", help="learn on the GPU")
    parser.add_argument(
        "--checkout", type=Path, default=ROOT, help="time the harness in this folder's .venv-*"
    )
    known = [*PARTS, *(name for rows in PARTS.values() for name in rows)]
    arguments, names, extra = parse(parser, known)
    failed = []
    for part, rows in PARTS.items():
        chosen = [name for name in rows if not names or part in names or name in names]
        if chosen:
            share = "Share of the ideal rate" if part == "declared" else "Cores in the simulator"
            print(f"\n| {part} | A step, ms | Runners | Batch | Steps a second | {share} |")
            print("|---" * 6 + "|", flush=True)
        for name in chosen:
            try:
                print(f"| {' | '.join(cells(name, rows[name], extra, arguments))} |", flush=True)
            except Unfinished as error:  # The other rows are still worth having.
                print(error, file=sys.stderr)
                failed.append(name)
    if failed:
        sys.exit(f"These did not finish: {', '.join(failed)}")


def cells(name: str, row: Row, extra: list[str], arguments: argparse.Namespace) -> list[str]:
    gpu, framework = "required" if arguments.gpu else "none", arguments.framework
    command = arguments.checkout / f".venv-{framework}/bin/harness"
    with node(command, row.declared) if row.declared else nullcontext([]) as address:
        overrides = [
            f"framework={framework}",
            f"resources.gpu={gpu}",
            *address,
            *row.overrides,
            *extra,
        ]
        workload = {"file": str(row.file), "overrides": overrides}
        workload |= {"framework": framework, "resources": {"gpu": gpu}}
        is_done = is_timed(arguments.seconds)
        run = measure(name, "harness", workload, is_done, checkout=arguments.checkout)
    # The other checkout may know settings that this one does not.
    of_env = [word for word in extra if word.startswith(("env.", "env="))]
    ms = row.ms or bare_ms(row.file, of_env)
    rate, last = run.rate("steps"), run.lines[-1]
    share = rate * ms / 1000 / (row.declared or CORES)
    batch = last["steps"] / len(run.lines)
    return [
        name,
        f"{ms:.3g}",
        str(last["runners"]),
        f"{batch:,.0f}",
        f"{rate:,.0f}",
        f"{share:.0%}",
    ]


@contextmanager
def node(command: Path, cores: int) -> Iterator[list[str]]:
    """A cluster of one node on loopback. Gives the overrides with which a run joins it."""
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        running(
            [command, "node", "--cpus", str(cores), "--port", str(port)],
            env=os.environ | {"RAY_TMPDIR": folder},
            stdout=subprocess.PIPE,
            text=True,
        ) as head,
    ):
        if not any(" is up" in line for line in head.stdout):
            raise Unfinished("harness node did not start.")
        yield [f"resources.address=127.0.0.1:{port}"]


def bare_ms(file: Path, overrides: list[str]) -> float:
    """The mean CPU time of a step, without the time that it takes to draw the actions."""
    reuse_freed_memory()  # As a runner does, which can make the simulator itself faster.
    settings = config.load(file, overrides).experiment.env
    adapter = factory.make(settings, EnvConfig(settings.args))
    spent, steps = 0.0, 0
    for seconds in random_play(adapter):
        spent, steps = spent + seconds, steps + 1
        if spent > BARE_SECONDS:
            break
    adapter.close()
    return 1000 * spent / steps


def random_play(adapter: EnvAdapter) -> Iterator[float]:
    """The CPU time of each step, with that of the reset after it if it ends an episode."""
    env: Any = adapter.env
    has_arrays = isinstance(env, ArrayEnv)
    reset, step = (
        (env.reset_arrays, env.step_arrays) if has_arrays else (adapter.reset, adapter.step)
    )
    last = reset(0)
    while True:
        if has_arrays:
            actions = np.array([adapter.space("action", seat).sample() for seat in env.seats])
        else:
            actions = {
                agent: adapter.space("action", agent).sample() for agent in last.observations
            }
        started = time.thread_time()
        last = step(actions)
        if has_arrays:
            is_over = last.all_terminated or last.all_truncated
        else:
            is_over = last.terminated.get(ALL) or last.truncated.get(ALL)
        if is_over:
            last = reset(None)
        yield time.thread_time() - started


if __name__ == "__main__":
    main()
