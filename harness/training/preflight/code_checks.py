"""Checks of the classes that an experiment names."""

from collections.abc import Iterator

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
_OTHER_STACKS_HOOKS = {
    "tensorflow": {"on_environment_created": "on_sub_environment_created"},
    "torch": {
        "on_sub_environment_created": "on_environment_created",
        "on_postprocess_trajectory": "rllib.training.learner_connector",
        "on_create_policy": "on_algorithm_init",
    },
}
"""For each framework, the hooks that RLlib never calls there, and what to use."""
_SETTING = "rllib.callbacks.callbacks_class"
_BUILT_IN_LAYERS = {
    "fcnet_hiddens",
    "fcnet_activation",
    "conv_filters",
    "conv_activation",
    "vf_share_layers",
    "free_log_std",
}


def sampler_hook(experiment: Experiment) -> str | None:
    own = _own_hooks(experiment)
    if uncalled := [hook for hook in _UNCALLED_HOOKS if hook in own]:
        raise ConfigError(f"{_SETTING}: {uncalled[0]} would never be called. Use on_train_result.")
    return next((f"the callback {hook}" for hook in _SAMPLER_HOOKS if hook in own), None)


def check_code(experiment: Experiment, layout: EnvLayout) -> list[str]:
    for setting, reference in experiment.rllib.connectors().items():
        usercode.load(reference, setting)
    notes = list(_callback_notes(experiment))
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


def _callback_notes(experiment: Experiment) -> Iterator[str]:
    own = _own_hooks(experiment)
    for hook, other in _OTHER_STACKS_HOOKS[experiment.framework].items():
        if hook in own and other not in own:
            yield f"{_SETTING}: RLlib never calls {hook} on {experiment.framework}. Use {other}."


def _own_hooks(experiment: Experiment) -> set[str]:
    if (reference := experiment.rllib.callbacks.callbacks_class) is None:
        return set()
    ancestors = _ancestors(reference, _SETTING, "RLlibCallback")
    return {name for kind in ancestors if kind.__name__ != "RLlibCallback" for name in vars(kind)}


def _ancestors(reference: str, setting: str, base: str) -> tuple[type, ...]:
    ancestors: tuple[type, ...] = getattr(usercode.load(reference, setting), "__mro__", ())
    if base not in [kind.__name__ for kind in ancestors]:
        is_old_torch = any(kind.__name__ == "TorchModelV2" for kind in ancestors)
        hint = " PyTorch runs on the RLModule stack, which takes no TorchModelV2." * is_old_torch
        raise ConfigError(f"{setting}: {reference} must be a subclass of RLlib's {base}.{hint}")
    return ancestors
