"""The settings of `model` that apply only to certain spaces, which a probe of the env finds."""

from dataclasses import replace

from harness.config import Experiment, Model
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError
from harness.spaces.observations import ObservationCodec

_UNUSED_BECAUSE = {
    "conv_filters": "no observation is an image or a board",
    "conv_activation": "no observation is an image",
    "encoder": "no observation holds a Repeated list",
    "attention_size": "no observation holds a Repeated list",
    "neighbour_action": "no observation holds a Repeated list",
}


def fit_layers(experiment: Experiment, layout: EnvLayout) -> None:
    """Give boards the `conv_filters` that no image takes, and refuse what applies to nothing."""

    def applies(key: str, name: str) -> bool:
        policy, model = layout.all_policies[name], experiment.settings_of(name).model
        if key == "encoder":
            return bool(policy.observations.lists) or model.encoder != "attention"
        if key in ("attention_size", "neighbour_action"):
            return bool(policy.observations.lists) or model.encoder != "auto"
        return bool(policy.observations.images or model.custom)

    blocks = [("model", experiment.model, list(layout.policies))]
    blocks += [(f"policies.{n}.model", block.model, [n]) for n, block in experiment.blocks.items()]
    for _, model, names in blocks:
        if model.conv_filters and not any(applies("conv_filters", name) for name in names):
            for name in names:
                if name in layout.policies and experiment.settings_of(name).model.conv_filters:
                    policy = layout.policies[name]
                    encoding = replace(policy.observations.encoding, boards_are_images=True)
                    codec = ObservationCodec(policy.env_observations.space, encoding)
                    frames = experiment.env.frame_stack
                    layout.policies[name] = policy.observing(codec, frames, layout.mask_key)
    for path, model, names in blocks:
        for key, lack in _UNUSED_BECAUSE.items():
            is_changed = getattr(model, key) != getattr(Model(), key)
            if is_changed and not any(applies(key, name) for name in names):
                raise ConfigError(f"{path}.{key} would be ignored: {lack}.")
