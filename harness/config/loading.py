"""From a file and overrides to checked trials, with every problem reported at once."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.config import rules, sweep
from harness.config.document import Document, code_references, native_path
from harness.config.problems import Problem, describe
from harness.config.settings import Experiment
from harness.errors import ConfigError

QUICKSTART = Path(__file__).with_name("quickstart.yaml")


@dataclass(frozen=True)
class Study:
    """An experiment and the trials that it expands to."""

    experiment: Experiment
    trials: tuple[sweep.Trial, ...]

    def references(self) -> set[str]:
        """Everything that any trial names as code to load."""
        trees = (trial.experiment.model_dump(exclude_unset=True) for trial in self.trials)
        return {reference for tree in trees for _, reference in code_references(tree)}

    def resolved(self) -> dict[str, Any]:
        """The settings with defaults written out, so that a later default cannot change them."""
        experiment = self.experiment
        tree = experiment.model_dump(mode="json", by_alias=True, exclude_unset=True)
        whole = experiment.model_dump(mode="json", by_alias=True, exclude_none=True)
        for key in ("name", "algorithm", "framework", "env", "sampler", "seeds", "stop"):
            tree[key] = whole[key]
        tree["checkpoint"] = whole["checkpoint"]
        tree.setdefault("policies", experiment.policies)
        if len({trial.experiment.algorithm for trial in self.trials}) == 1:
            first = self.trials[0].experiment
            policies = [first.settings_of(name) for name in list(first.blocks) or [""]]
            common = experiment.model_copy(update={"algorithm": first.algorithm}).settings_of(None)
            for section in ("model", "training"):
                tree[section] = tree.get(section, {}) | {
                    key: value
                    for key, value in getattr(common, section).model_dump(mode="json").items()
                    if not all(rules.why_unread(first, p, section, key) for p in policies)
                }
        return {key: tree[key] for key in Experiment.model_fields if key in tree}


def load(config: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Study:
    """Read and check an experiment. With no file, the quick-start."""
    path = QUICKSTART if config is None else native_path(os.fspath(config))
    document = Document.read(path)
    document.data.setdefault("name", path.stem)
    for assignment in overrides:
        document = document.override(assignment)
    document = _with_gpu_default(document)
    experiment = _validated(document)
    _refuse((document, problem) for problem in sweep.search_problems(experiment))

    points = sweep.points(experiment)
    documents = [_at_point(document, point) for point in points]
    variants = [_validated(each) for each in documents]
    pairs = list(zip(documents, variants, strict=True))
    # In a sweep, a setting earns its place if any trial reads it.
    unread = set.intersection(*({p.key for p in rules.unread(variant)} for variant in variants))
    _refuse(
        [(each, problem) for each, variant in pairs for problem in rules.conflicts(variant)]
        + [
            (documents[0], problem)
            for problem in rules.unread(variants[0])
            if problem.key in unread
        ]
    )
    crossed = itertools.product(zip(points, variants, strict=True), experiment.seeds)
    trials = (
        sweep.Trial(f"trial_{index:03d}", point, seed, variant)
        for index, ((point, variant), seed) in enumerate(crossed)
    )
    return Study(experiment, tuple(trials))


def _with_gpu_default(document: Document) -> Document:
    mode, resources = os.environ.get("HARNESS_GPU"), document.data.get("resources") or {}
    # `auto` leaves the choice to the machine, and a Compose service is how the machine makes it.
    if mode and isinstance(resources, dict) and str(resources.get("gpu", "auto")).lower() == "auto":
        return document.assign("resources.gpu", mode, f"HARNESS_GPU={mode}")
    return document


def _at_point(document: Document, point: dict[str, Any]) -> Document:
    for path, value in point.items():
        document = document.assign(path, value, document.where(("search", "space", path)))
    return document


def _validated(document: Document) -> Experiment:
    try:
        return Experiment.model_validate(document.data)
    except ValidationError as error:
        raise _error((document, problem) for problem in describe(error)) from None


def _refuse(problems: Iterable[tuple[Document, Problem]]) -> None:
    if found := list(problems):
        raise _error(found)


def _error(problems: Iterable[tuple[Document, Problem]]) -> ConfigError:
    lines = {(document.where(problem.key), str(problem)) for document, problem in problems}

    def in_file_order(line: tuple[str, str]) -> tuple[str, int, str]:
        source, _, number = line[0].rpartition(":")
        return source, int(number) if number.isdigit() else 0, line[1]

    return ConfigError("\n".join(": ".join(line) for line in sorted(lines, key=in_file_order)))
