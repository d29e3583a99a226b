"""Everything that can be checked before Ray starts."""

import platform
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from harness import backends, hardware, usercode
from harness.backends.protocol import Job
from harness.config import Experiment, Study
from harness.envs.layout import Layout
from harness.envs.survey import survey
from harness.errors import ConfigError
from harness.hardware import Inventory
from harness.plan import Plan, make_plan

_SAMPLER_HOOKS = (
    "on_environment_created",
    "on_sub_environment_created",
    "on_episode_created",
    "on_episode_start",
    "on_episode_step",
    "on_episode_end",
    "on_postprocess_trajectory",
    "on_sample_end",
)
_UNCALLED_HOOKS = (
    "on_learn_on_batch",
    "on_evaluate_start",
    "on_evaluate_end",
    "on_checkpoint_loaded",
    "on_env_runners_recreated",
)
_BUILT_IN_LAYERS = {
    "fcnet_hiddens",
    "fcnet_activation",
    "conv_filters",
    "conv_activation",
    "vf_share_layers",
    "free_log_std",
}


@dataclass(frozen=True)
class Prepared:
    study: Study
    inventory: Inventory
    plan: Plan
    jobs: dict[str, Job]
    notes: list[str]

    def describe(self) -> dict[str, Any]:
        """The policy mapping, the hardware and the plan, as JSON."""
        experiment, layout = self.study.experiment, next(iter(self.jobs.values())).layout
        policies = {
            name: {
                "patterns": list(layout.mapping.patterns[name]),
                "agents": list(policy.agents),
                "trainable": experiment.settings_of(name).trainable,
                "observation_space": str(policy.observations.space),
                "action_space": str(policy.actions.space),
                "inputs": policy.size,
                "images": [list(image.shape) for image in policy.observations.images],
            }
            for name, policy in layout.policies.items()
        }
        return {
            "name": experiment.name,
            "algorithm": experiment.algorithm,
            "framework": experiment.framework,
            "env": experiment.env.source,
            "stop": experiment.stop.model_dump(by_alias=True, exclude_none=True),
            "policies": policies,
            "hardware": asdict(self.inventory),
            "plan": asdict(self.plan),
            "versions": _versions(experiment),
            "notes": self.notes,
        }


def prepare(study: Study) -> Prepared:
    experiment = study.experiment
    _require_framework(experiment)
    inventory = hardware.inspect(experiment.resources.gpu, experiment.framework)
    hooks = {trial.id: hook for trial in study.trials if (hook := _sampler_hook(trial.experiment))}
    plan = make_plan(study, inventory, hooks)

    layouts: dict[str, Layout] = {}
    jobs, notes = {}, []
    for trial in study.trials:
        variant = trial.experiment
        key = variant.model_dump_json(include={"env", "policies", "model"})
        if key not in layouts:
            layouts[key] = survey(variant)
            notes += layouts[key].notes + _check_code(variant, layouts[key])
        jobs[trial.id] = Job(variant, layouts[key], plan.trials[trial.id], trial.seed)
    return Prepared(study, inventory, plan, jobs, list(dict.fromkeys(notes)))


def _require_framework(experiment: Experiment) -> None:
    name = experiment.framework
    if missing := [module for module in backends.MODULES[name] if not find_spec(module)]:
        raise ConfigError(
            f"framework is {name}, but {missing[0]} is not installed here.\n"
            f"  Fix: install harness with its `{name}` extra, or use its Compose service."
        )


def _sampler_hook(experiment: Experiment) -> str | None:
    setting, reference = (
        "rllib.callbacks.callbacks_class",
        experiment.rllib.callbacks.callbacks_class,
    )
    if reference is None:
        return None
    ancestors = _ancestors(reference, setting, "RLlibCallback")
    own = {
        name for kind in ancestors if not kind.__module__.startswith("ray.") for name in vars(kind)
    }
    if uncalled := [hook for hook in _UNCALLED_HOOKS if hook in own]:
        raise ConfigError(f"{setting}: {uncalled[0]} would never be called. Use on_train_result.")
    return next((f"the callback {hook}" for hook in _SAMPLER_HOOKS if hook in own), None)


def _check_code(experiment: Experiment, layout: Layout) -> list[str]:
    for setting, reference in experiment.rllib.connectors().items():
        usercode.load(reference, setting)
    notes = []
    for name in layout.policies:
        model = experiment.settings_of(name).model
        if model.custom:
            _ancestors(model.custom, "model.custom", backends.MODEL_BASE[experiment.framework])
            notes += [
                f"model.{key} goes to your model in model_config, and counts only if it reads it."
                for key in sorted(_BUILT_IN_LAYERS)
                if getattr(model, key) != type(model).model_fields[key].default
            ]
    return notes


def _ancestors(reference: str, setting: str, base: str) -> tuple[type, ...]:
    ancestors: tuple[type, ...] = getattr(usercode.load(reference, setting), "__mro__", ())
    if base not in [kind.__name__ for kind in ancestors]:
        raise ConfigError(f"{setting}: {reference} must be a subclass of RLlib's {base}.")
    return ancestors


def _versions(experiment: Experiment) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in (
        "harness",
        "ray",
        "numpy",
        "gymnasium",
        *backends.MODULES[experiment.framework],
    ):
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions
