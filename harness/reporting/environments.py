"""Tells which configurations were scored on the same environment, and so can be ranked together."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import usercode
from harness.config import variables
from harness.config.document import leaves
from harness.envs.schedule import merged
from harness.reporting.configuration import Configuration, shown
from harness.runs import task as tasks

_HASH = "hash of "


def environment_of(configuration: Configuration) -> dict[str, Any]:
    """The settings that decide what a policy can score, keyed by their paths.

    Arguments that the run searches are left out: its user asked for that comparison.
    """
    experiment, task = configuration.experiment, configuration.task
    # A curriculum is judged by where it ends.
    layers = [experiment.env.args]
    layers += [experiment.curriculum.stages[-1].args] if experiment.curriculum else []
    layers += [experiment.evaluation.args] if configuration.is_evaluated else []
    found = dict(leaves(variables.comparable(merged(*layers)), ("env", "args")))
    # The task has the number that a variable stood for.
    found |= {k: task[k] for k, v in found.items() if k in task and str(v).startswith("${")}
    found |= {k: v for k, v in task.items() if k.startswith("env.randomize.")}
    searched = tuple(f"{path}." for path in configuration.environment_params)
    found = {k: v for k, v in found.items() if not f"{k}.".startswith(searched)}
    found = {k: portable(v, configuration.run.path) for k, v in found.items() if v != {}}
    found.pop("env.args.render_mode", None)
    opponents = sorted(
        f"{task.get(f'policies.{name}.fixed') or 'frozen'} as {shown(block.agents)}"
        for name, block in experiment.blocks.items()
        if not block.learns
    )
    run = configuration.run
    if (hashes := run.plan.get("fingerprints")) is None:
        hashes = tasks.fingerprints(experiment, run.path)
    found |= {_HASH + k: v for k, v in hashes.items() if not f"{k}.".startswith(searched)}
    return found | {
        "name": _name(experiment.env.source),
        f"{_HASH}code": task.get("env.source"),
        "wrappers": task.get("env.wrappers"),
        "opponents": task.get("self_play.opponents") or opponents or None,
    }


def key_of(environment: dict[str, Any]) -> str:
    """The file's name is left out, so that a renamed copy of the code is the same environment."""
    return json.dumps(environment | {"name": None}, sort_keys=True, default=str)


def titles(environments: Sequence[dict[str, Any]]) -> list[str]:
    """Each environment's name, with what sets it apart from the others of that name."""
    found = []
    for environment in environments:
        namesakes = [each for each in environments if each["name"] == environment["name"]]
        details = [
            _detail(key, value)
            for key, value in environment.items()
            if value is not None and any(each.get(key) != value for each in namesakes)
        ]
        found.append(environment["name"] + (f" ({', '.join(details)})" if details else ""))
    return found


def _detail(key: str, value: Any) -> str:
    name = key.removeprefix(_HASH).removeprefix("env.args.")
    return f"{name} {value[:7]}" if key.startswith(_HASH) else f"{name}={shown(value)}"


def _name(source: str) -> str:
    file = usercode.file_of(source)
    return f"{file.name}:{source.rpartition(':')[2]}" if file else source


def portable(value: Any, run: Path) -> Any:
    """Each run has its own copy of the code and its data, under the same name. 2.0 is 2."""
    if isinstance(value, list):
        return [portable(each, run) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.replace(f"{run}/", "") if isinstance(value, str) else value
