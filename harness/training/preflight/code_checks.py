"""Checks of the classes that an experiment names."""

from harness import backends, usercode
from harness.config import Experiment
from harness.envs.spec import EnvLayout
from harness.errors import ConfigError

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


def sampler_hook(experiment: Experiment) -> str | None:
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


def check_code(experiment: Experiment, layout: EnvLayout) -> list[str]:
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
