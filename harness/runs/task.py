"""The settings that make up a task. Returns can be compared only while these stay the same."""

import filecmp
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from harness import usercode
from harness.config import Experiment
from harness.config.document import leaves
from harness.config.settings import MASK_KEY
from harness.runs import atomic, imports
from harness.runs.sources import SOURCE

_CODE = (".py", ".pyc", ".so")


def describe(experiment: Experiment) -> dict[str, Any]:
    """The task's settings as JSON values, keyed by their paths."""
    env = experiment.env
    found = dict(leaves(env.args, ("env", "args")))
    found |= {
        "env.source": _code_identity(env.source),
        "env.action_mask": env.action_mask is not False
        if env.mask_key == MASK_KEY
        else env.mask_key,
    }
    for name, distribution in env.randomize.items():
        found[f"env.randomize.{name}"] = distribution.model_dump(exclude_none=True)
    if env.wrappers:
        found["env.wrappers"] = [(_code_identity(each.source), each.args) for each in env.wrappers]
    if experiment.score:
        found["score"] = experiment.score.model_dump()
    if experiment.curriculum:
        found["curriculum.stages"] = [stage.args for stage in experiment.curriculum.stages]
    if experiment.self_play:
        found["self_play.sides"] = experiment.self_play.sides
        opponents = experiment.self_play.fixed_opponents.values()
        found["self_play.opponents"] = sorted(map(_code_identity, opponents))
    for name, block in experiment.blocks.items():
        found[f"policies.{name}.agents"] = block.agents
        found[f"policies.{name}.trainable"] = block.learns
        found[f"policies.{name}.fixed"] = block.fixed and _code_identity(block.fixed)
    return json.loads(atomic.as_json(found))


def changed_data(before: Experiment, after: Experiment, run: Path) -> list[str]:
    """The run's data files that differ from those beside a newly named environment file."""
    old, new = (usercode.file_of(each.env.source) for each in (before, after))
    if not (old and new and old != new and old.is_relative_to(run / SOURCE)):
        return []
    copy, data = data_in_copy(old, run)
    pairs = ((each, new.parent / os.path.relpath(each, old.parent)) for each in data)
    return [
        str(ours.relative_to(copy))
        for ours, theirs in pairs
        if theirs.is_file() and not filecmp.cmp(ours, theirs, shallow=False)
    ]


def data_in_copy(code: Path, run: Path) -> tuple[Path, list[Path]]:
    """The folder of the run's copy that holds that code file, and the data files in it."""
    first = run / SOURCE / code.relative_to(run / SOURCE).parts[0]
    copy = first if first.name.isdecimal() else run / SOURCE
    return copy, [each for each in copy.rglob("*") if each.is_file() and each.suffix not in _CODE]


def _code_identity(reference: str) -> str:
    """Identify code by a hash of all that it imports, so that moving it changes nothing."""
    file = usercode.file_of(reference := usercode.as_file(reference))
    if not (file and file.is_file()):
        return reference
    code = imports.follow([file], [usercode.import_root(file)])
    borrowed, _ = imports.from_other_folders(code.other_imports, sys.path)
    # Git may change the line endings.
    contents = sorted(
        b"\n".join(each.read_bytes().splitlines())
        for each in imports.with_packages(code.files) | borrowed.keys()
    )
    return f"{hashlib.sha256(b''.join(contents)).hexdigest()[:16]}:{reference.rpartition(':')[2]}"
