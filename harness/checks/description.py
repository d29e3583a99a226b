"""What `check` shows, and a run stores as plan.json."""

import math
import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

from harness import backends
from harness.checks.prepare import Prepared, cost_of
from harness.config import Experiment, validation
from harness.models.spec import PointerHeadSpec
from harness.plan.sampling import FRAGMENT_LENGTH
from harness.plan.timing import run_seconds, study_seconds
from harness.runs.files import sources
from harness.selfplay.sides import describe_self_play

_START_SECONDS = 3


def describe(prepared: Prepared) -> dict[str, Any]:
    experiment, first = prepared.study.experiment, prepared.first
    layout, cost, curriculum = first.layout, cost_of(first), experiment.curriculum
    host, gpu, *_ = cost.footprint
    policies = {
        name: {
            "patterns": list(layout.mapping.patterns[name]),
            "agents": list(policy.agents),
            "trainable": experiment.settings_of(name).trainable,
            "observation_space": str(policy.env_observations.space),
            "action_space": str(policy.actions.space),
            "inputs": policy.size,
            "images": [list(image.shape) for image in policy.observations.images],
            "fixed": name in layout.fixed,
            # Whether masks are known to come. Any that come later are applied too.
            "masked": policy.declares(layout.mask_key) if policy.masked is None else policy.masked,
            "critic_inputs": policy.critic_inputs,
            "neighbour_choices": len(
                PointerHeadSpec.of(policy, experiment.settings_of(name).model).lists
            ),
        }
        for name, policy in layout.all_policies.items()
    }
    return {
        "name": experiment.name,
        "preset": experiment.preset,
        "training": first.experiment.settings_of(None).training.model_dump(),
        "algorithm": experiment.algorithm,
        "framework": experiment.framework,
        "env": experiment.env.source,
        "stop": experiment.stop.model_dump(by_alias=True, exclude_none=True),
        "score": experiment.score and experiment.score.model_dump(),
        "baselines": list(experiment.baselines),
        "curriculum": curriculum
        and curriculum.model_dump() | {"mode": curriculum.mode_with(experiment.score_mode)},
        "self_play": describe_self_play(first.experiment, layout),
        "policies": policies,
        "hardware": asdict(prepared.inventory),
        "plan": asdict(prepared.plan),
        "step_seconds": None if experiment.env.is_external else layout.step_seconds,
        "expected_seconds": _expected_seconds(prepared),
        "cost": asdict(cost) | {"footprint": {"host": host, "gpu": gpu}},
        "kl_coeffs": {
            name: experiment.settings_of(name).training.kl_coeff
            for name in validation.with_networks(experiment)
        },
        "versions": _versions(experiment),
        "listening": prepared.listening,
        "data": sources.data_paths(experiment),
        "notes": list(dict.fromkeys(prepared.notes)),
        "warnings": list(prepared.warnings),
    }


def _expected_seconds(prepared: Prepared) -> float | None:
    """For all trials to train from the start. None if only a score or the clients can end one."""
    seconds = []
    for spec in prepared.specs.values():
        experiment, iteration = spec.experiment, spec.plan.iteration_seconds
        if every := experiment.evaluation.every:
            length = spec.layout.episode_steps or FRAGMENT_LENGTH
            rounds = math.ceil(experiment.evaluation.episodes / max(1, spec.plan.env_runners))
            iteration += rounds * length * spec.layout.step_seconds / every
        if experiment.env.is_external or not (own := run_seconds(experiment, iteration)):
            return None
        seconds.append(own)
    return _START_SECONDS + study_seconds(seconds, prepared.plan.concurrent_trials)


def _versions(experiment: Experiment) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    packages = "harness", "ray", "numpy", "gymnasium", *backends.MODULES[experiment.framework]
    for package in packages:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions
