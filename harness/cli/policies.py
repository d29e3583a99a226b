"""The commands that use a run's policies."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from typer import Argument, Option

import harness
from harness import environ
from harness.checks.slow_check import playing
from harness.cli import score_tables
from harness.cli.tables import show_final
from harness.cli.terminal import JSON, OVERRIDES, RUN, Terminal, path_option, session
from harness.cli.text import show_warnings
from harness.config.settings import Server
from harness.errors import ConfigError, Interrupted
from harness.inference.score_csv import ScoreCsv
from harness.signals import Signals

TRIAL = Option(None, help="Such as trial_002, or 2. Default: the best.")
ITERATION = Option(None, help="The iteration of a kept checkpoint. Default: the best.")
SEED = Option(0, help="The seed of the first episode.")
EXPLORE = Option(
    None,
    "--explore/--greedy",
    help="Sample actions, or take the likeliest. Default: as the policy was scored.",
)
SIDES = Option(
    [],
    "--side",
    metavar="GLOB",
    help="One side's agents; give it twice. Default: the two agents, or the two policies.",
)


@contextmanager
def _on_the_cpu(as_json: bool = False) -> Iterator[Terminal]:
    """A session that shows the progress which `harness.inference` logs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A run may be using the GPU.
    # Threads that spin between small operations are slow on cores that a run is using.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if summary := getattr(record, "summary", None):
                show_final(terminal.err, summary)
            terminal.err.print(record.getMessage())

    logger = logging.getLogger("harness.inference")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler := Handler())
    try:
        with session(as_json) as terminal:
            try:
                yield terminal
            except KeyboardInterrupt:
                raise Interrupted(signal.SIGINT) from None
    finally:
        logger.removeHandler(handler)


def evaluate(
    run: str = RUN,
    episodes: int = Option(20, help="How many episodes to play. With --against, on each side."),
    seed: int = SEED,
    trial: str | None = TRIAL,
    iteration: int | None = ITERATION,
    overrides: list[str] = OVERRIDES,
    explore: bool | None = EXPLORE,
    video: Path | None = path_option("Record the first episode: .gif, or with ffmpeg .mp4."),
    against: list[str] = Option(
        [],
        metavar="OPPONENT",
        help="Play it from both sides: random, file.py:function, RUN or RUN@ITERATION.",
    ),
    sides: list[str] = SIDES,
    grid: list[str] = Option(
        [],
        metavar="PATH=A,B,C",
        help="Evaluate at each value, as in env.args.size=8,16. Repeat it to cross settings.",
    ),
    csv: Path | None = path_option("Write the scores, a row for each variant."),
    as_json: bool = JSON,
) -> None:
    """Score a checkpoint beside its baselines or against opponents, with no Ray and no GPU."""
    with _on_the_cpu(as_json) as terminal:
        _refuse_together("--grid", grid, {"--against": against, "--side": sides, "--video": video})
        _refuse_together("--csv", csv, {"--against": against})
        table = ScoreCsv(csv) if csv else None
        options: dict[str, Any] = {"episodes": episodes, "seed": seed, "explore": explore}
        options.update(trial=trial, iteration=iteration, overrides=overrides)
        if grid:
            with playing(), environ.updated(environ.ONE_THREAD):
                from harness.inference.grid import evaluate_grid

                score_tables.show_grid(terminal.out, scores := evaluate_grid(run, grid, **options))
        else:
            scores = harness.evaluate(run, **options, video=video, against=against, sides=sides)
            show = score_tables.show_matches if against else score_tables.show_evaluation
            show(terminal.out, scores)
        show_warnings(terminal.out, scores["warnings"])
        if video:
            terminal.out.print(f"Video: {scores['video']}")
        if table:
            scores["csv"] = table.write(scores["variants"] if grid else [scores])
            terminal.out.print(f"Table: {scores['csv']}")
        terminal.answer(scores)


def _refuse_together(option: str, value: object, others: dict[str, object]) -> None:
    if value and (given := [name for name, other in others.items() if other]):
        raise ConfigError(
            f"{option} cannot be used with {' or '.join(given)}. Run them as separate commands, "
            "and choose one variant of the environment with --set."
        )


def tournament(
    players: list[str] = Argument(
        metavar="PLAYER...",
        help="RUN, RUN@ITERATION, RUN@all, an export or file.py:function. A run alone enters all "
        "its checkpoints.",
    ),
    episodes: int = Option(50, help="How many games a pair plays on each side."),
    seed: int = SEED,
    sides: list[str] = SIDES,
    overrides: list[str] = OVERRIDES,
    explore: bool | None = EXPLORE,
    as_json: bool = JSON,
) -> None:
    """Play everyone against everyone, and rate them with the random player at 0."""
    with _on_the_cpu(as_json) as terminal:
        greedy = None if explore is None else not explore
        results = harness.tournament(
            *players, episodes=episodes, seed=seed, sides=sides, overrides=overrides, greedy=greedy
        )
        terminal.answer(results)
        score_tables.show_tournament(terminal.out, results)


def export(
    run: str = RUN,
    out: Path = path_option("A new or empty folder.", "DIR", default=...),
    trial: str | None = TRIAL,
    iteration: int | None = ITERATION,
    without_wrappers: bool = Option(
        False,
        "--without-wrappers",
        help="Export although env.wrappers change the observations or actions: you apply them "
        "yourself.",
    ),
    as_json: bool = JSON,
) -> None:
    """Write the policies as ONNX, with all that is needed to use them."""
    with _on_the_cpu(as_json) as terminal:
        written = harness.export(
            run, out, trial=trial, iteration=iteration, without_wrappers=without_wrappers
        )
        terminal.answer(written)
        show_warnings(terminal.out, written["warnings"])
        for name, gap in written["differences"].items():
            closeness = f"to {gap:.1g}" if gap else "exactly"
            terminal.out.print(f"{name}.onnx agrees with the checkpoint {closeness}.")
        terminal.out.print("Exported {trial}, iteration {iteration}: {out}".format(**written))


def serve(
    run: str = Argument(metavar="RUN", help="A run directory, or an export."),
    host: str = Option(Server().host, help="Any address but loopback needs $HARNESS_TOKEN."),
    port: int = Server().port,
    trial: str | None = TRIAL,
    iteration: int | None = ITERATION,
    explore: bool | None = EXPLORE,
    max_episodes: int | None = Option(
        None, help="The most episodes open at once. Default: the run's."
    ),
    episode_timeout: float | None = Option(
        None, help="Seconds with no request that end an episode. Default: the run's."
    ),
) -> None:
    """Serve a run's policies over HTTP, until stopped."""
    with _on_the_cpu() as terminal, Signals(), suppress(KeyboardInterrupt):
        from harness.inference import policy

        limits = {"max_episodes": max_episodes, "episode_timeout": episode_timeout}
        options = {"host": host, "port": port} | {k: v for k, v in limits.items() if v is not None}
        policy.serve(run, options, trial, iteration, explore, terminal.out.print)
