"""The `harness` command."""

from typing import Any

import typer

from harness.cli import policies, project, runs, supervisor, training


class _Program(typer.Typer):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Called with nothing, as the console script does, it takes over the process."""
        if arguments or options:
            return super().__call__(*arguments, **options)
        supervisor.run(lambda: self(prog_name="harness"))


app = _Program(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"harness {metadata.version('harness')}, on Ray {metadata.version('ray')}")
        raise typer.Exit


@app.callback()
def _options(
    _: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version."),
) -> None:
    """Train multi-agent RLlib PPO and APPO from YAML."""


for commands in (
    (project.init, training.train, training.check, training.resume, training.doctor),
    (runs.ls, runs.diff, runs.report, runs.watch),
    (policies.evaluate, policies.tournament, policies.export, policies.serve),
    (project.import_, project.schema, training.node),
):
    for command in commands:
        app.command(command.__name__.removesuffix("_"))(command)
