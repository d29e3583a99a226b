"""RLlib's `env` as our `env.source`, and what RLlib would have done to that environment."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PLACEHOLDER = "FILE.py:CLASS"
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


def code_reference(name: str, folder: Path) -> str:
    """`module.Class` as `module:Class`, or as a file if it lies in `folder`. Others are kept."""
    name = re.sub(r"^<class '(.*)'>$", r"\1", name)
    module, _, last = name.rpartition(".")
    if not (module and all(part.isidentifier() for part in name.split("."))):
        return name
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    # The translation may be saved anywhere, and the working directory is searched anyway.
    if file.is_file() and folder.resolve() != Path.cwd():
        return f"{file.resolve()}:{last}"
    return f"{module}:{last}"


def is_atari(sources: list[str], config: dict[str, Any]) -> bool:
    is_marked = config.get("is_atari") is True or config.get("_is_atari") is True
    return is_marked or any(map(_ATARI.fullmatch, sources))


def to_do(sources: list[str], config: dict[str, Any]) -> Iterator[str]:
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
