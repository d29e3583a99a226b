"""What a config meant on RLlib's old or new API stack, beyond the values that it holds."""

import re
from collections.abc import Iterator
from typing import Any

from harness.importing.values import PLACEHOLDER, grid, is_unset

OLD_MODEL, NEW_MODEL = "model", ("model_config", "_model_config", "model_config_dict")
_FLAGS = ("enable_rl_module_and_learner", "_enable_new_api_stack", "_enable_learner_api")
_LEARNERS = ("num_learners", "num_learner_workers")
PER_LEARNER = ("train_batch_size_per_learner", "_train_batch_size_per_learner")
_ATARI_GAMES = (
    "Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk "
    "Bowling Boxing Breakout Centipede ChopperCommand CrazyClimber Defender DemonAttack "
    "DoubleDunk Enduro FishingDerby Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond "
    "Kangaroo Krull KungFuMaster MontezumaRevenge MsPacman NameThisGame Phoenix Pitfall Pong "
    "PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders "
    "StarGunner Surround Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor "
    "YarsRevenge Zaxxon"
)
_ATARI = re.compile(
    rf"(.*:)?(ALE/\w+|\w+(NoFrameskip|Deterministic)|{_ATARI_GAMES.replace(' ', '|')})-v\d"
)
Config = dict[str, Any]


def is_new(config: Config) -> bool:
    """With no flag, a file is taken to be for the old stack unless it has the new one's keys."""
    flags = [config[key] for key in _FLAGS if isinstance(config.get(key), bool)]
    new_keys = (*NEW_MODEL, *_LEARNERS, *PER_LEARNER)
    return flags[0] if flags else any(not is_unset(config.get(key)) for key in new_keys)


def unread_models(config: Config) -> tuple[str, ...]:
    """A config that holds a block for each stack's model says which stack it is for."""
    flag = config.get(_FLAGS[0])
    if flag is True and "_model_config" in config:
        return (OLD_MODEL,)
    return NEW_MODEL if flag is False else ()


def learners(config: Config) -> int:
    """Each has a batch and a minibatch of the configured size, and their gradients are averaged."""
    counts = (config.get(key) for key in _LEARNERS if is_new(config))
    return max([1, *(count for count in counts if type(count) is int)])


def dense_layers(model: Config, has_images: bool, is_new_stack: bool) -> Config:
    """The model with all of its dense layers in `fcnet_hiddens`, where that builds the same one."""
    head = "head_fcnet" if is_new_stack and "post_fcnet_hiddens" not in model else "post_fcnet"
    body, after = model.get("fcnet_hiddens", [256, 256]), model.get(f"{head}_hiddens") or []
    activation = model.get(f"{head}_activation", "relu")
    has_images = has_images or bool(model.get("conv_filters"))
    if model.get("custom_model") or not isinstance(after, list) or not (after or has_images):
        return model
    if head == "head_fcnet" and after and (model.get("use_lstm") or model.get("vf_share_layers")):
        return model  # Each head has those layers to itself.
    rest = {k: v for k, v in model.items() if k not in (f"{head}_hiddens", f"{head}_activation")}
    if has_images or body == []:  # RLlib builds no `fcnet_hiddens` for an image.
        return rest | {"fcnet_hiddens": after, "fcnet_activation": activation}
    # The old stack gives all of them `fcnet_activation`.
    is_alike = head == "post_fcnet" or activation == model.get("fcnet_activation", "tanh")
    return rest | {"fcnet_hiddens": body + after} if is_alike and isinstance(body, list) else model


def defaults(config: Config, algorithms: list[str]) -> Config:
    """RLlib's defaults that `preset: rllib` does not give, by our settings."""
    found: Config = {
        "evaluation.explore": config.get("explore") is not False,
        "rllib.reporting.metrics_num_episodes_for_smoothing": 100,
    }
    if algorithms == ["PPO"] and learners(config) > 1:
        found["training.minibatch_size"] = 128 * learners(config)
    if algorithms == ["APPO"]:
        if config.get("batch_mode") != "complete_episodes":
            found["rllib.env_runners.rollout_fragment_length"] = 50
        if not is_unset(config.get("minibatch_size")):
            found["training.shuffle_batch_per_epoch"] = False
        if not is_new(config):
            found["model.vf_share_layers"] = True
    return found


def differences(config: Config, algorithms: list[str]) -> Iterator[str]:
    """What no setting of ours can keep."""
    yield (
        "The built-in network gets each observation scaled by its bounds, has its own default "
        "convolutions and dense layers for images, and keeps to any action mask."
    )
    if is_new(config):
        yield "Initial weights are drawn as on RLlib's old stack, not by PyTorch's defaults."
    if "APPO" in algorithms:
        yield (
            "An iteration of APPO is one batch, where RLlib's took at least 10 seconds by default. "
            "Whatever counts iterations comes sooner. No batch is learned from twice."
        )
    if algorithms[1:]:
        yield "APPO's trials lack RLlib's fragments of 50 steps, and its shared value layers."
    if any(grid(config.get(key)) for key in _LEARNERS):
        yield "The number of learners was a grid. The batch sizes are those of one learner."
    if config.get("clip_rewards") is True:
        yield "clip_rewards clips to 1, where RLlib took the sign."
    for key, (usual, text) in _ONLY_USUAL.items():
        if not is_unset(value := config.get(key)) and value != usual:
            yield f"{key} was {value}. {text}."


_ONLY_USUAL = {
    "normalize_actions": (True, "Here, outputs from -1 to 1 always span an action's bounds"),
    "grad_clip_by": ("global_norm", "Here, grad_clip always limits the global norm"),
    "count_steps_by": ("env_steps", "Here, train_batch_size always counts environment steps"),
    "explore": (True, "Here, training always samples its actions"),
    "vtrace": (True, "Here, APPO always uses V-trace"),
    "use_critic": (True, "Here, there is always a critic"),
    "opt_type": ("adam", "Here, the optimiser is always Adam"),
}


def is_atari(sources: list[str], config: Config) -> bool:
    is_marked = config.get("is_atari") is True or config.get("_is_atari") is True
    return is_marked or any(map(_ATARI.fullmatch, sources))


def to_do_for_env(sources: list[str], config: Config) -> Iterator[str]:
    for source in sources:
        if source.startswith("__main__:") or not re.search(r":|-v\d+$", source):
            yield f"If {source} was registered by your script, write env.source: {PLACEHOLDER}."
    if is_atari(sources, config) and config.get("preprocessor_pref", "deepmind") == "deepmind":
        yield (
            "RLlib would have added its Atari preprocessing: grey frames of 84 by 84, a stack of "
            "four, clipped rewards, and an episode for each life. For the same, write "
            "env.wrappers: [{source: 'ray.rllib.env.wrappers.atari_wrappers:wrap_deepmind', args: "
            "{dim: 84}}] and rllib.environment.clip_rewards: 1. That wrapper needs OpenCV, and "
            "the id needs ale_py: before it."
        )
