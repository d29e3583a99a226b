"""Checks of the classes that an experiment names."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from harness import backends, usercode
from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError
from harness.spaces.structure import leaf_spaces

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
    "on_workers_recreated",
    "on_evaluate_offline_start",
    "on_evaluate_offline_end",
    "on_offline_eval_runners_recreated",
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
    return next((f"the callback {hook}" for hook in _SAMPLER_HOOKS if hook in own), None)


def check_code(experiment: Experiment, layout: EnvLayout) -> list[str]:
    for setting, reference in experiment.rllib.connectors().items():
        usercode.load(reference, setting)
    notes: list[str] = []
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


def refusals(experiment: Experiment, layout: EnvLayout) -> list[str]:
    """What a new experiment is refused for."""
    rescaled = (_rescaled_indices(experiment, layout, name) for name in layout.policies)
    return [*_uncalled_hooks(experiment), *filter(None, rescaled)]


def _uncalled_hooks(experiment: Experiment) -> Iterator[str]:
    own = _own_hooks(experiment)
    for hook in _UNCALLED_HOOKS:
        if hook in own:
            yield f"{_SETTING}: {hook} would never be called. Use on_train_result."
    # A class that is written for both of RLlib's stacks has the counterpart too.
    present = own | experiment.rllib.connectors().keys()
    for hook, other in _OTHER_STACKS_HOOKS[experiment.framework].items():
        if hook in own and other not in present:
            yield f"{_SETTING}: RLlib never calls {hook} on {experiment.framework}. Use {other}."


def _rescaled_indices(experiment: Experiment, layout: EnvLayout, name: str) -> str | None:
    """Only its author knows whether a model takes a whole number as an index or an amount."""
    model, codec = experiment.settings_of(name).model, layout.policies[name].env_observations
    if not model.custom or "custom_inputs" in model.model_fields_set:
        return None
    for path, space in leaf_spaces(codec.space):
        is_mask = f"{path}.".startswith(f"{layout.mask_key}.")
        if isinstance(space, spaces.Box):
            is_image = space.dtype == np.uint8 and len(space.shape) > 1 and space.high.max() == 255
            is_moved = (space.low.ravel() != -1) | (space.high.ravel() != 1)
            is_changed = experiment.env.normalize or (codec.encoding.scales(space) & is_moved).any()
            is_whole = is_mask or (np.dtype(space.dtype).kind in "biu" and not is_image)
        else:
            is_changed, is_whole = experiment.env.normalize, isinstance(space, spaces.MultiBinary)
        if is_changed and is_whole:
            field = f"observation.{path}" if path else "the observation"
            return (
                f"The custom model of policy {name} would get {field} rescaled, no longer as whole "
                "numbers. If it takes them as indices or flags, write model.custom_inputs: raw. "
                "If rescaled ones suit it, write model.custom_inputs: encoded."
            )
    return None


def _own_hooks(experiment: Experiment) -> set[str]:
    if (reference := experiment.rllib.callbacks.callbacks_class) is None:
        return set()
    ancestors = _ancestors(reference, _SETTING, "RLlibCallback")
    return {name for kind in ancestors if kind.__name__ != "RLlibCallback" for name in vars(kind)}


def _ancestors(reference: str, setting: str, base: str) -> tuple[type, ...]:
    ancestors: tuple[type, ...] = getattr(usercode.load(reference, setting), "__mro__", ())
    if base not in [kind.__name__ for kind in ancestors]:
        hint = ""
        if any(kind.__name__ == "TorchModelV2" for kind in ancestors):
            hint = " PyTorch runs on the RLModule stack, which takes no TorchModelV2."
        raise ConfigError(f"{setting}: {reference} must be a subclass of RLlib's {base}.{hint}")
    return ancestors
