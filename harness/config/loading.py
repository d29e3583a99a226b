"""Loads a file and its overrides into validated trials, and reports every problem at once."""

import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness import invocation
from harness.config import presets, sweep, validation, variables
from harness.config.document import Document, code_references, native_path, split
from harness.config.messages import MAX_PROBLEMS, Problem, describe
from harness.config.settings import Experiment
from harness.errors import ConfigError
from harness.runs import migrate

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
_GATES = {"algorithm", "framework", "source", "custom", "encoder", "use_kl_loss"}
_GATES |= {"every", "scheduler", "agents", "space", "init_from", "samples", "seeds"}
_GATES |= {"preset", "rnn", "num_minibatches", "curriculum", "self_play"}
"""Settings that other checks depend on. If one is invalid, those checks would mislead: stop."""


class InvalidSettings(ConfigError):
    problems: Sequence[Problem] = ()


@dataclass(frozen=True)
class Study:
    """An experiment and the trials that it expands to."""

    experiment: Experiment
    trials: tuple[sweep.Trial, ...]
    document: Document = field(default_factory=Document)
    extremes: tuple[Experiment, ...] = ()
    """The experiment at each end of each searched range, which Optuna or PBT may reach."""

    def variants(self) -> list[Experiment]:
        return [*(trial.experiment for trial in self.trials), *self.extremes]

    def references(self) -> set[str]:
        """Every reference to user code, as `file.py:name` or `module:name`, in any trial."""
        distinct = {id(variant): variant for variant in self.variants()}.values()
        trees = (each.model_dump(exclude_unset=True, exclude={"search"}) for each in distinct)
        return {reference for tree in trees for _, reference in code_references(tree)}

    def with_params(self, trial: sweep.Trial, params: dict[str, Any]) -> sweep.Trial:
        """The trial at another point of the search space."""
        if params == trial.params:
            return trial
        collector = _ProblemCollector(self.document)
        variant = collector.validated(_at_point(self.document, params))
        collector.raise_if_any()
        return replace(trial, params=params, experiment=variant)

    def with_local_paths(self, params: dict[str, Any]) -> dict[str, Any]:
        """Stored search values as this study has them: with its file paths, and in its format."""
        found = dict(params)
        for path, distribution in self.experiment.search.space.items() if params else ():
            if not (options := distribution.options) or params[path] in options:
                continue
            if path == "training":
                found[path] = migrate.training_choice(params[path], self.experiment.preset)
            else:
                name = Path(str(params[path])).name
                found[path] = next((o for o in options if Path(str(o)).name == name), params[path])
        return found

    def with_values(self, values: Mapping[str, Any], origin: str) -> "Study":
        return expand(self.document.assign_all({k: (v, origin) for k, v in values.items()}))

    def resolved(self) -> dict[str, Any]:
        """The settings with defaults written out, so that a later default cannot change them."""
        experiment = self.experiment
        tree = experiment.model_dump(by_alias=True, exclude_unset=True)
        with_defaults = experiment.model_dump(by_alias=True, exclude_none=True)
        for key in ("name", "preset", "algorithm", "framework", "env", "sampler", "seeds", "stop"):
            tree[key] = with_defaults[key]
        if "iterations" not in (self.document.data.get("stop") or {}):
            tree["stop"].pop("iterations", None)  # The default, which a searched rule replaces.
        tree["env"]["team_reward"] = experiment.env.team_reward  # A null overrides a preset.
        variants = self.variants()
        if experiment.env.scale_bounds == "auto" or not any(v.env.normalize for v in variants):
            del tree["env"]["scale_bounds"]
        if "one_per_process" not in experiment.env.model_fields_set:
            del tree["env"]["one_per_process"]  # A written `false` overrules the check of copies.
        tree["checkpoint"] = experiment.checkpoint.model_dump()
        if experiment.self_play:
            tree["self_play"] = with_defaults["self_play"]
        tree.setdefault("policies", experiment.policies)
        evaluation = experiment.evaluation.model_dump(exclude={"episodes"})
        tree["evaluation"] = tree.get("evaluation", {}) | evaluation
        for unread in map(split, _unread_by_all(variants)):
            if presets.is_from_preset(self.document, unread):
                del reduce(getitem, unread[:-1], tree)[unread[-1]]
        # Where the preset's annealing did not apply, a resume that adds a stop must not begin it.
        tree.setdefault("training", {}).setdefault("anneal_lr", False)
        if len({variant.algorithm for variant in variants}) == 1:
            first = variants[0]
            policies = [first.settings_of(name) for name in validation.with_networks(first)]
            common = experiment.model_copy(update={"algorithm": first.algorithm}).settings_of(None)
            for section in ("model", "training"):
                tree[section] = tree.get(section, {}) | {
                    key: value
                    for key, value in getattr(common, section).model_dump().items()
                    if not all(validation.why_unused(first, p, section, key) for p in policies)
                }
        stored: dict[str, Any] = variables.as_written(tree)
        return {key: stored[key] for key in Experiment.model_fields if key in stored}


def load(config: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Study:
    """Read and check an experiment. With no file, the quick-start."""
    path = QUICKSTART if config is None else native_path(os.fspath(config))
    if (path / "summary.json").is_file():
        raise ConfigError(
            f"{path} is a run, not an experiment. To continue it: {invocation.command()} resume RUN"
        )
    document = Document.read(path)
    if is_rllib_format(document.data):
        raise ConfigError(
            f"{path} is an experiment in RLlib's own format. Translate it first:\n"
            f"  harness import {shlex.quote(str(path))} > experiment.yaml"
        )
    is_in_run = path.with_name("summary.json").is_file() and path.name == "experiment.yaml"
    document.is_stored = is_in_run and document.stored_file == document.source
    document.data.setdefault("name", path.stem)
    return expand(document, overrides)


def is_rllib_format(data: dict[str, Any]) -> bool:
    """Whether it is a file of the `rllib train` command, or a trial's params.json."""
    blocks = [data, *(v for k, v in data.items() if k not in Experiment.model_fields)]
    if any(isinstance(block, dict) and {"run", "config"} <= block.keys() for block in blocks):
        return True
    if any(isinstance(block, dict) and {"run", "env"} <= block.keys() for block in blocks[1:]):
        return True
    return {"env_config", "gamma", "train_batch_size"} <= data.keys()


def expand(document: Document, overrides: Sequence[str] = ()) -> Study:
    for assignment in overrides:
        document = document.override(assignment)
    document = presets.applied(_with_gpu_default(document))
    collector = _ProblemCollector(document)
    experiment = collector.validated(document)
    document = collector.usable
    collector.add(document, _typed_encoding(document))
    size = 0 if document.is_stored else sweep.size_of(document.data)
    if problems := list(sweep.search_problems(experiment, size)):
        collector.add(document, problems)
        collector.raise_if_any()

    points = sweep.points(experiment)
    documents = [_at_point(document, p) for p in points + sweep.extremes(experiment, points[0])]
    variants = [collector.validated(each) for each in documents]
    for each, variant in zip(documents, variants, strict=True):
        collector.add(each, validation.conflicts(variant))
    unread = _unread_by_all(variants)
    # A run wrote out every default, which a resume or an extending file may leave unread. A copy
    # that is run by itself may have been edited.
    is_copy = document.stored_file == document.source and not document.is_stored
    of_a_run = None if is_copy else document.stored_file
    for problem in validation.unread(variants[0]):
        key = split(problem.path)
        is_excused = of_a_run and document.where(key).startswith(of_a_run)
        if problem.path in unread and not (is_excused or presets.is_from_preset(document, key)):
            collector.add(documents[0], [problem])
    collector.raise_if_any()

    crossed = itertools.product(zip(points, variants, strict=False), experiment.seeds)
    trials = (
        sweep.Trial(f"trial_{index:03d}", point, seed, variant)
        for index, ((point, variant), seed) in enumerate(crossed)
    )
    return Study(experiment, tuple(trials), document, tuple(variants[len(points) :]))


def _typed_encoding(document: Document) -> Iterator[Problem]:
    """`env.scale_bounds` may come only with a run's settings or weights."""
    allowed = "init_from", document.stored_file or "init_from"
    for path in ("env.scale_bounds", "search.space.env.scale_bounds"):
        if document.get(key := split(path)) and not document.where(key).startswith(allowed):
            yield Problem(path, "is not a setting. Remove it.")


def _unread_by_all(variants: Iterable[Experiment]) -> set[str]:
    """In a sweep, a setting is unused only if no trial reads it."""
    return set.intersection(*({p.path for p in validation.unread(each)} for each in variants))


def _with_gpu_default(document: Document) -> Document:
    mode, resources = os.environ.get("HARNESS_GPU"), document.data.get("resources") or {}
    # Each Compose service sets HARNESS_GPU. It replaces `auto`, but not an explicit choice.
    if mode and isinstance(resources, dict) and str(resources.get("gpu", "auto")).lower() == "auto":
        return document.assign("resources.gpu", mode, f"HARNESS_GPU={mode}")
    return document


def _at_point(document: Document, point: dict[str, Any]) -> Document:
    document = document.assign_all(
        {path: (value, document.where(("search", "space", path))) for path, value in point.items()}
    )
    # A searched block replaces the file's, and the preset fills it as it would after a `--set`.
    return presets.applied(document, point) if any("." not in path for path in point) else document


class _ProblemCollector:
    """Collects problems, and goes on validating while the remaining settings can be checked."""

    def __init__(self, document: Document) -> None:
        self._found = {(where, Problem(path, text)) for where, path, text in document.duplicates}
        self.usable = document
        """The last document that was validated, without its faulty settings."""

    def add(self, document: Document, problems: Iterable[Problem]) -> None:
        self._found |= {(document.where(p.key or split(p.path)), p) for p in problems}

    def validated(self, document: Document) -> Experiment:
        try:
            self.usable = document
            return Experiment.model_validate(document.data)
        except ValidationError as error:
            problems = list(describe(error))
        self.add(document, problems)
        keys = [problem.key for problem in problems]
        if len(problems) < MAX_PROBLEMS and not any(map(_GATES.intersection, keys)):
            self.usable = document.without(keys)
            with suppress(ValidationError):
                return Experiment.model_validate(self.usable.data)
        raise self._error()

    def raise_if_any(self) -> None:
        if self._found:
            raise self._error()

    def _error(self) -> ConfigError:
        def in_file_order(line: tuple[str, Problem]) -> tuple[str, int, Problem]:
            source, _, number = line[0].rpartition(":")
            return source, int(number) if number.isdigit() else 0, line[1]

        found = sorted(self._found, key=in_file_order)
        lines = [f"{where}: {problem}" for where, problem in found]
        more = ["There are more problems than these."] if len(lines) > MAX_PROBLEMS else []
        error = InvalidSettings("\n".join(lines[:MAX_PROBLEMS] + more))
        error.problems = [problem for _, problem in found]
        return error
