"""What a stored run becomes on this machine, and which changes it cannot take."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.config import Experiment, Model, Study, rules
from harness.config.loading import expand
from harness.envs.described import differences
from harness.errors import ConfigError
from harness.runs import checkpoint
from harness.runs.stored import StoredRun
from harness.training.origins import FREE_TO_CHANGE
from harness.training.prepare import Prepared

_OF_THE_MACHINE = ("gpus_per_trial", "env_runners")


def study_of(run: StoredRun, overrides: Sequence[str]) -> tuple[Study, Study | None]:
    """The run's study, and the same with fewer demands, for a machine that cannot meet those."""
    document = run.document()
    study, before = expand(document, overrides), run.study()
    if changes := list(dict.fromkeys(_breaking_changes(before, study))):
        raise ConfigError(
            f"{', '.join(changes)} cannot change in a resumed run: its checkpoints would not fit. "
            "Train anew, with init_from if the models stay the same."
        )
    modest = expand(document.without(("resources", key) for key in _OF_THE_MACHINE), overrides)
    return study, None if modest.experiment.resources == study.experiment.resources else modest


def check_checkpoints(run: StoredRun, prepared: Prepared) -> None:
    """An environment may have other spaces here, or with other arguments."""
    for entry in run.summary.trials:
        whole, _ = run.directory.trial(entry.id).checkpoints()
        if not (stored := whole and checkpoint.read(whole[-1].path).facts.get("layout")):
            continue
        layout = prepared.job_for(run.trial_at(prepared.study, entry.id)).layout
        if stored["policies"].keys() != layout.everyone.keys():
            raise ConfigError(
                f"The checkpoint has the policies {', '.join(stored['policies'])}, but the "
                f"environment's agents now make {', '.join(layout.everyone)}."
            )
        for name, policy in layout.policies.items():
            prepared.notes += differences(stored["policies"][name], name, policy)


def _breaking_changes(before: Study, after: Study) -> Iterator[str]:
    def identities(study: Study) -> list[Any]:
        return [(trial.params, trial.seed) for trial in study.trials]

    if identities(after)[: len(before.trials)] != identities(before):
        space = before.experiment.search.space
        pinned = [path for path in space if space[path] != after.experiment.search.space.get(path)]
        yield from pinned or [
            "seeds" if before.experiment.seeds != after.experiment.seeds else "search"
        ]
        return
    for old, new in zip(before.trials, after.trials, strict=False):
        facts = _facts_of(new.experiment)
        yield from (
            key for key, value in _facts_of(old.experiment).items() if facts.get(key) != value
        )


def _facts_of(experiment: Experiment) -> dict[str, Any]:
    names = rules.with_networks(experiment)
    facts: dict[str, Any] = {
        "algorithm": experiment.algorithm,
        "framework": experiment.framework,
        "env.normalize": experiment.env.normalize,
        "search.searcher": experiment.search.searcher,
        "search.scheduler": experiment.search.scheduler,
        "policies": names if experiment.blocks else experiment.policies,
        "init_from": [experiment.origin_of(name) for name in names],
    }
    models = [experiment.settings_of(name).model for name in names]
    facts["model.custom"] = [bool(model.custom) for model in models]
    for key in Model.model_fields.keys() - FREE_TO_CHANGE:
        facts[f"model.{key}"] = [getattr(model, key) for model in models]
    return facts
