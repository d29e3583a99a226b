"""The settings that make up a task. Returns can be compared only while these stay the same."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import usercode
from harness.config import Experiment, Study, variables
from harness.config.document import leaves
from harness.config.settings import MASK_KEY
from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.files import code, sources
from harness.runs.files.kept import RECORD, SOURCE, Entry, KeptFiles

_WITH_CODE = ("env.source", "env.wrappers", "self_play.opponents", ".fixed")


def describe(experiment: Experiment) -> dict[str, Any]:
    """The task's settings as JSON values, keyed by their paths."""
    env = experiment.env
    found = dict(leaves(env.args, ("env", "args")))
    found["env.source"] = code.identity(env.source)
    is_masked = env.action_mask is not False
    found["env.action_mask"] = is_masked if env.mask_key == MASK_KEY else env.mask_key
    for name, distribution in env.randomize.items():
        found[f"env.randomize.{name}"] = distribution.model_dump(exclude_none=True)
    if env.wrappers:
        found["env.wrappers"] = [(code.identity(each.source), each.args) for each in env.wrappers]
    if experiment.score:
        found["score"] = experiment.score.model_dump()
    if experiment.curriculum:
        found["curriculum.stages"] = [stage.args for stage in experiment.curriculum.stages]
    if experiment.self_play:
        found["self_play.sides"] = experiment.self_play.sides
        opponents = experiment.self_play.fixed_opponents.values()
        found["self_play.opponents"] = sorted(map(code.identity, opponents))
    for name, block in experiment.blocks.items():
        found[f"policies.{name}.agents"] = block.agents
        found[f"policies.{name}.trainable"] = block.learns
        found[f"policies.{name}.fixed"] = block.fixed and code.identity(block.fixed)
    return json.loads(atomic.as_json(variables.comparable(found | _numbers(found))))


def at_start(run: Path, plan: dict[str, Any], experiment: Experiment) -> dict[str, Any]:
    """What `describe` gave when the run last started, which later edits cannot change."""
    stored = variables.comparable(variables.hidden(plan.get("task") or {}))
    if stored and (run / RECORD).exists():
        return dict(stored)
    # The code of a run with no record of its files was hashed together with its whole package.
    now = describe(experiment)
    return (stored or now) | {key: now[key] for key in now if key.endswith(_WITH_CODE)}


def fingerprints(experiment: Experiment, run: Path) -> dict[str, str]:
    """Hashes of the environment's data, to tell two versions of it apart."""
    kept, found = KeptFiles(run), {}
    data = {path: entry for path, entry in kept.entries.items() if entry.is_data}
    for setting, _, path in sources.named(experiment):
        entry = kept.find(path)
        if entry and data.pop(entry.path, None) and setting.startswith("env."):
            found[setting] = _hash([entry])
    return found | ({"data": _hash(data.values())} if data else {})


def changed_data(run: Path, before: Experiment, study: Study) -> list[str]:
    """The files that a resume takes anew, and that differ from the run's."""
    kept, after, changed = KeptFiles(run), study.experiment, []
    old, new = (usercode.file_of(each.env.source) for each in (before, after))
    for entry in sources.renewed(after, kept, study.document.overridden):
        places = [entry.path]
        if old and new and old != new:  # The new code may lie elsewhere, with its own data.
            inner = os.path.relpath(entry.path, kept.original_of(old.parent))
            places.append(f"{new.parent}/{inner}")
        if entry.is_data and any(map(entry.differs_from, places)):
            changed.append(os.path.relpath(entry.path, kept.origins[SOURCE].folder))
    return changed


def _hash(entries: Iterable[Entry]) -> str:
    hashes = sorted(f"{each.size}:{each.sha256}" for each in entries)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]


def _numbers(task: dict[str, Any]) -> dict[str, Any]:
    """The variables that are numbers or flags. Any other may be a secret, and is not recorded."""
    found = {}
    for path, text in task.items():
        if isinstance(text, str) and variables.comparable(text) == text and "${" in text:
            with suppress(ConfigError):
                found[path] = variables.revealed(text, (path,))
    return {path: value for path, value in found.items() if not isinstance(value, str)}
