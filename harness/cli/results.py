"""The commands that take a run."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import harness
from harness.checks.slow_check import playing
from harness.cli import evaluation_table, match_tables, tables
from harness.cli.display import ConsoleListener
from harness.cli.final_table import show_final
from harness.cli.session import AsJson, Overrides, RunName, print_json, session
from harness.cli.terminal import Terminal
from harness.config.document import native_path
from harness.config.settings import Server
from harness.errors import ConfigError
from harness.inference.score_csv import ScoreCsv
from harness.signals import Signals

TrialName = Annotated[str | None, typer.Option(help="Such as trial_002, or 2. Default: the best.")]
Iteration = Annotated[
    int | None, typer.Option(help="The iteration of a kept checkpoint. Default: the best.")
]
Explore = Annotated[
    bool | None,
    typer.Option(
        "--explore/--greedy",
        help="Sample actions, or take the likeliest. Default: as the policy was scored.",
        show_default=False,
    ),
]
Sides = Annotated[
    list[str] | None,
    typer.Option(
        "--side",
        metavar="GLOB",
        help="One side's agents; give it twice. Default: the two agents, or the two policies.",
    ),
]
Seed = Annotated[int, typer.Option(help="The seed of the first episode.")]
_SERVER = Server()


@contextmanager
def _on_the_cpu(as_json: bool = False) -> Iterator[Terminal]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A run may be using the GPU.
    # Threads that spin between small operations are slow on cores that a run is using.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with session(as_json) as terminal:
        yield terminal


@contextmanager
def _showing_progress(terminal: Terminal) -> Iterator[None]:
    logger = logging.getLogger("harness.inference")
    logger.setLevel(logging.INFO)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if summary := getattr(record, "summary", None):
                show_final(terminal.err, summary)
            terminal.err.print(record.getMessage(), soft_wrap=True)

    logger.addHandler(handler := Handler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


def evaluate(
    run: RunName,
    episodes: Annotated[
        int, typer.Option(help="How many episodes to play. With --against, on each side.")
    ] = 20,
    seed: Seed = 0,
    trial: TrialName = None,
    iteration: Iteration = None,
    overrides: Overrides = None,
    explore: Explore = None,
    video: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=native_path,
            help="Record the first episode: .gif, or with ffmpeg .mp4.",
        ),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPPONENT",
            help="Play it from both sides: random, file.py:function, RUN or RUN@ITERATION.",
        ),
    ] = None,
    sides: Sides = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH=A,B,C",
            help="Evaluate at each value, as in env.args.size=8,16. Repeat it to cross settings.",
        ),
    ] = None,
    csv: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", parser=native_path, help="Write the scores, a row for each variant."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint beside its baselines or against opponents, with no Ray and no GPU."""
    with _on_the_cpu(as_json) as terminal, _showing_progress(terminal):
        _refuse_together("--grid", grid, {"--against": against, "--side": sides, "--video": video})
        _refuse_together("--csv", csv, {"--against": against})
        table = ScoreCsv(csv) if csv else None
        options: dict[str, Any] = {
            "episodes": episodes,
            "seed": seed,
            "trial": trial,
            "iteration": iteration,
            "overrides": overrides or (),
            "explore": explore,
        }
        show: Callable[[Console, dict[str, Any]], None]
        if grid:
            from harness.inference.grid import evaluate_grid

            with playing():
                scores, show = evaluate_grid(run, grid, **options), evaluation_table.show_grid
        else:
            scores = harness.evaluate(
                run, **options, video=video, against=against or (), sides=sides or ()
            )
            show = match_tables.show_matches if against else evaluation_table.show_evaluation
        if not as_json:
            show(terminal.out, scores)
        if table:
            scores["csv"] = table.write(scores["variants"] if grid else [scores])
        if as_json:
            print_json(terminal, {"ok": True, **scores})
        elif table:
            terminal.out.print(f"Table: {scores['csv']}", soft_wrap=True)


def _refuse_together(option: str, value: object, others: dict[str, object]) -> None:
    if value and (given := [name for name, other in others.items() if other]):
        raise ConfigError(
            f"{option} cannot be used with {' or '.join(given)}. Run them as separate commands, "
            "and choose one variant of the environment with --set."
        )


def tournament(
    players: Annotated[
        list[str],
        typer.Argument(
            metavar="PLAYER...",
            help="RUN, RUN@ITERATION, RUN@all, an export or file.py:function. A run alone "
            "enters all its checkpoints.",
        ),
    ],
    episodes: Annotated[int, typer.Option(help="How many games a pair plays on each side.")] = 50,
    seed: Seed = 0,
    sides: Sides = None,
    overrides: Overrides = None,
    explore: Explore = None,
    as_json: AsJson = False,
) -> None:
    """Play everyone against everyone, and rate them with the random player at 0."""
    with _on_the_cpu(as_json) as terminal, _showing_progress(terminal):
        results = harness.tournament(
            *players,
            episodes=episodes,
            seed=seed,
            sides=sides or (),
            overrides=overrides or (),
            greedy=None if explore is None else not explore,
        )
        if as_json:
            print_json(terminal, {"ok": True, **results})
        else:
            match_tables.show_tournament(terminal.out, results)


def export(
    run: RunName,
    out: Annotated[
        Path, typer.Option(metavar="DIR", parser=native_path, help="A new or empty folder.")
    ],
    trial: TrialName = None,
    iteration: Iteration = None,
    without_wrappers: Annotated[
        bool,
        typer.Option(
            "--without-wrappers",
            help="Export although env.wrappers change the observations or actions: you apply "
            "them yourself.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write the policies as ONNX, with all that is needed to use them."""
    with _on_the_cpu(as_json) as terminal, _showing_progress(terminal):
        written = harness.export(
            run, out, trial=trial, iteration=iteration, without_wrappers=without_wrappers
        )
        if as_json:
            print_json(terminal, {"ok": True, **written})
            return
        tables.show_warnings(terminal.out, written["warnings"])
        for name, gap in written["differences"].items():
            terminal.out.print(f"{name}.onnx agrees with the checkpoint to {gap:.1g}.")
        terminal.out.print(
            "Exported {trial}, iteration {iteration}: {out}".format(**written), soft_wrap=True
        )


def serve(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or an export.")],
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs $HARNESS_TOKEN.")
    ] = _SERVER.host,
    port: int = _SERVER.port,
    trial: TrialName = None,
    iteration: Iteration = None,
    explore: Explore = None,
    max_episodes: Annotated[
        int | None, typer.Option(help="The most episodes open at once. Default: the run's.")
    ] = None,
    episode_timeout: Annotated[
        float | None,
        typer.Option(help="Seconds with no request that end an episode. Default: the run's."),
    ] = None,
) -> None:
    """Serve a run's policies over HTTP, until stopped."""
    with _on_the_cpu() as terminal, Signals(), suppress(KeyboardInterrupt):
        from harness.inference import policy

        given = {
            "host": host,
            "port": port,
            "max_episodes": max_episodes,
            "episode_timeout": episode_timeout,
        }
        options = {name: value for name, value in given.items() if value is not None}
        policy.serve(
            run, options, trial, iteration, explore, ConsoleListener(terminal.out).on_message
        )
