"""The `harness` command."""

from typing import Annotated, Any

import typer

from harness.cli import cluster, project, reports, results, runs, supervisor, training


class _Program(typer.Typer):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Called with nothing, as the console script does, it takes over the process."""
        if arguments or options:
            return super().__call__(*arguments, **options)
        supervisor.run(lambda: self(prog_name="harness"))


app = _Program(
    help="Train multi-agent RLlib PPO and APPO from YAML.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"harness {metadata.version('harness')}, on Ray {metadata.version('ray')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


for name, command in {
    "init": project.init,
    "train": training.train,
    "check": training.check,
    "resume": training.resume,
    "doctor": cluster.doctor,
    "ls": runs.ls,
    "diff": runs.diff,
    "report": reports.report,
    "watch": reports.watch,
    "evaluate": results.evaluate,
    "tournament": results.tournament,
    "export": results.export,
    "serve": results.serve,
    "import": training.import_experiment,
    "schema": training.schema,
    "node": cluster.node,
}.items():
    app.command(name)(command)  # type: ignore[type-var]
