"""Probes each distinct environment of a study once."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from harness import backends, processes
from harness.checks import code, copies
from harness.config import Experiment, Study
from harness.config.document import leaves
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError
from harness.probing.probe import probe_env
from harness.spaces.observations import ObservationCodec

Layouts = dict[str, EnvLayout]
"""By `probed_settings`."""


def probed_settings(experiment: Experiment) -> str:
    probed: Any = dict.fromkeys(("env", "policies", "model", "curriculum", "rllib"), True)
    unprobed = {"env": {"one_per_process", "batched"}}
    settings = experiment.model_dump(include=probed | {"evaluation": {"args"}}, exclude=unprobed)
    return repr(settings)


def probe_all(study: Study, others: Sequence[Experiment], notes: list[str]) -> Layouts:
    """The layouts of the study's variants and of the `others`."""
    experiments: dict[str, Experiment] = {}
    for each in (*study.variants(), *others):
        experiments.setdefault(probed_settings(each), each)
    # A simulator may keep its first arguments, so all but the first trial's are probed in forks,
    # before this process builds one. A framework that is in use already would not work in a fork.
    first, can_fork = study.trials[0].experiment, backends.can_fork()
    forked = {
        key: probe_in_a_fork(each)
        for key, each in experiments.items()
        if can_fork and each.env != first.env
    }
    copies.refuse_kept_args(study, notes)
    layouts = {}
    for key, each in experiments.items():
        layouts[key] = forked.get(key) or probe_env(each)
        notes += judged(study, each, layouts[key])
    return layouts


def probe_in_a_fork(experiment: Experiment) -> EnvLayout:
    def probe() -> tuple[EnvLayout, bool]:
        return probe_env(experiment), experiment.framework in sys.modules

    layout, has_imported_framework = processes.isolated(probe)
    if has_imported_framework:
        backends.preload(experiment.framework)
    return layout


def judged(study: Study, experiment: Experiment, layout: EnvLayout) -> list[str]:
    """Raise the layout's refusals, or return its notes.

    A run that is resumed with the same environment is only warned, so that no work is lost.
    """
    refusals, document = layout.refusals + code.refusals(experiment, layout), study.document
    paths = (("env", *name.split(".")) for name, _ in leaves(document.data.get("env", {})))
    is_changed = any(document.where(path).startswith("--set") for path in paths)
    is_excused = document.is_stored and (study.experiment.env.is_lenient or not is_changed)
    if refusals and not is_excused:
        raise ConfigError("\n".join(refusals))
    return refusals + layout.notes + code.check_code(experiment, layout)


def unnormalized(layout: EnvLayout) -> EnvLayout:
    """The layout that a probe would give with `env.normalize: false`."""
    for name, policy in layout.all_policies.items():
        now, frames = policy.env_observations, policy.frames.count if policy.frames else 1
        codec = ObservationCodec(now.space, replace(now.encoding, scales_wide_bounds=True))
        changed = policy.observing(codec, frames, layout.mask_key)
        layout.change(name, observations=changed.observations, frames=changed.frames)
    return layout
