"""Settles which policies have masks, and refuses those that would be missed or misread."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.envs.adapters import ALL
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.probing.random_play import Player, RandomPlay
from harness.spaces.masks import USUAL_KEYS
from harness.spaces.structure import Space, leaf_spaces

SEARCH_STEPS = 5000
"""How long to play on for a mask that `env.action_mask` insists on."""
_MASK_LIKE = re.compile("mask|avail|legal|valid|allowed|feasible", re.I)
_OF_ACTIONS = re.compile("action|move", re.I)
_INVERTED = re.compile("invalid|illegal|unavail", re.I)


class MaskLikes:
    """The fields of one policy's observations and infos that look like masks."""

    def __init__(self, policy: PolicySpaces) -> None:
        self._options = sum(policy.actions.discrete_sizes)
        self.found = {
            path: not _INVERTED.search(path)
            for path, space in leaf_spaces(policy.env_observations.space)
            if space.shape and np.prod(space.shape) == self._options
            if _MASK_LIKE.search(path) and "[]" not in path
        }
        """By its key, whether each has flags for the allowed options."""

    def add_field(self, path: str, values: np.ndarray) -> None:
        if path in self.found and not np.isin(values, (0, 1)).all():
            self.found[path] = False
            if not _is_additive(values):
                del self.found[path]

    def add_info(self, info: Any, agents: int = 1, prefix: str = "") -> None:
        for name, value in info.items() if isinstance(info, Mapping) else ():
            key = str(name)
            if isinstance(value, Mapping) and prefix.count(".") < 3:
                self.add_info(value, agents, f"{prefix}{key}.")
            elif isinstance(value, np.ndarray | list | tuple) and _MASK_LIKE.search(key):
                if not (flat := np.array(list(_numbers_in(value)))).size:
                    continue
                fits = flat.size in (self._options, self._options * agents)
                may_be_indices = _OF_ACTIONS.search(key) and not _INVERTED.search(key)
                are_indices = may_be_indices and np.isin(flat, range(self._options)).all()
                if fits and np.isin(flat, (0, 1)).all():
                    self.found.setdefault(prefix + key, not _INVERTED.search(key))
                elif are_indices or (fits and _is_additive(flat)):
                    self.found[prefix + key] = False


class MaskChecks:
    def __init__(self, layout: EnvLayout) -> None:
        self.likely = {name: MaskLikes(each) for name, each in layout.policies.items()}
        self._with_masks: set[str] = set()
        self._misplaced: str | None = None

    def add(self, play: RandomPlay) -> None:
        self._with_masks |= play.stats.masks_seen
        infos = play.env.env_batch.last_infos(0)
        for holder in (infos, infos.get(ALL), infos.get("__common__")):
            keys = (key for key in USUAL_KEYS if isinstance(holder, Mapping) and key in holder)
            self._misplaced = self._misplaced or next(keys, None)

    def settle(self, player: Player) -> None:
        """With `auto`, a policy that has shown no mask applies them from its first one on."""
        layout, env = player.layout, player.experiment.env
        expecting = {name: each for name, each in layout.all_policies.items() if each.masked}
        declaring = {name for name, each in expecting.items() if each.declares(layout.mask_key)}
        have = self._with_masks | declaring
        lacking = [name for name in layout.policies if name in expecting.keys() - have]
        hint = self._hint({k: v for name in lacking for k, v in self.likely[name].found.items()})
        if not env.requires_mask:
            for name in expecting.keys() - self._with_masks:
                layout.change(name, masked=None)
            if lacking and hint:
                layout.refusals.append(
                    f"Policy {lacking[0]} has shown no action_mask. {hint} If it is no mask, "
                    "write env.action_mask: false."
                )
        elif not expecting:
            layout.refusals.append("env.action_mask would be ignored: no action is discrete.")
        elif not have and not _meets_a_mask(player.play(), SEARCH_STEPS // (10 if hint else 1)):
            layout.refusals.append(
                f"env.action_mask asks for masks, but random play found no {env.mask_key} in an "
                f"observation or info. {hint or '`auto` waits for a late action_mask.'}"
            )

    def _hint(self, likely: dict[str, bool]) -> str:
        if keys := list(filter(likely.get, likely)):
            verb = "looks like one" if len(keys) == 1 else "look like one"
            return f"{' and '.join(keys)} {verb}. To apply it, write env.action_mask: {keys[0]}."
        if likely:
            return (
                f"{next(iter(likely))} looks like one in another form. Put a 1 for each allowed "
                "option, and a 0 for the others, in the info as action_mask."
            )
        if self._misplaced:
            return f"The infos have {self._misplaced} for no agent: put it in each agent's info."
        return ""


def _meets_a_mask(play: RandomPlay, steps: int) -> bool:
    return any(play.stats.masks_seen for _ in play.up_to(steps))


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        for part in value:
            yield from _numbers_in(part)
    elif isinstance(value, Real | np.bool_):
        yield float(value)


def _is_additive(values: np.ndarray) -> bool:
    """Whether they could be added to logits, as 0 and minus infinity are."""
    return bool(((values == 0) | (values <= -1e4)).all())


def has_flags(space: Space, mask_key: str) -> bool:
    """Whether a Box holds flags, of which a custom model may take the logarithm."""
    return any(
        isinstance(box, spaces.Box)
        and (box.low == 0).all()
        and (box.high == 1).all()
        and (box.low.dtype.kind in "biu" or _MASK_LIKE.search(path) or path.startswith(mask_key))
        for path, box in leaf_spaces(space)
    )
