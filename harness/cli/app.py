"""The `harness` command."""

import typer

from harness.cli import machines, results, training

app = typer.Typer(
    help="Train multi-agent RLlib PPO and APPO from YAML.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

for name, command in {
    "train": training.train,
    "check": training.check,
    "resume": training.resume,
    "doctor": machines.doctor,
    "report": results.report,
    "evaluate": results.evaluate,
    "export": results.export,
    "serve": results.serve,
    "import": training.import_experiment,
    "schema": training.schema,
    "node": machines.node,
}.items():
    app.command(name)(command)  # type: ignore[type-var]
