"""Settles which policies have masks, and refuses those that would be missed or misread."""

from collections.abc import Iterator, Mapping
from itertools import islice

from harness.config import Experiment
from harness.envs.adapters import ALL
from harness.envs.layout import EnvLayout
from harness.probing.discovery import Discovered
from harness.probing.input_advice import SeenInputs
from harness.probing.random_play import RandomPlay
from harness.spaces.actions import mask_fields
from harness.spaces.masks import USUAL_KEYS

SEARCH_STEPS = 5000
"""How long to play on for a mask that `env.action_mask` insists on."""


class MaskChecks:
    def __init__(self, experiment: Experiment, layout: EnvLayout) -> None:
        self._env, self._layout = experiment.env, layout
        self._with_masks: set[str] = set()
        self._misplaced: str | None = None

    def add(self, play: RandomPlay) -> None:
        self._with_masks |= play.env.episode_stats.masks_seen
        infos = play.env.env_batch.last_infos(0)
        for holder in (infos, infos.get(ALL), infos.get("__common__")):
            keys = (key for key in USUAL_KEYS if isinstance(holder, Mapping) and key in holder)
            self._misplaced = self._misplaced or next(keys, None)

    def settle(self, found: Discovered, seen: Mapping[str, SeenInputs], play: RandomPlay) -> None:
        """With `auto`, a policy that has shown no mask applies them from its first one on."""
        layout, env = self._layout, self._env
        expecting = {name: each for name, each in layout.all_policies.items() if each.masked}
        declaring = {name for name, each in expecting.items() if each.declares(layout.mask_key)}
        have = self._with_masks | declaring
        lacking = [name for name in layout.policies if name in expecting.keys() - have]
        hint = self._hint({k: v for name in lacking for k, v in seen[name].likely_masks.items()})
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
        elif not have and not _meets_a_mask(play, SEARCH_STEPS // (10 if hint else 1)):
            layout.refusals.append(
                f"env.action_mask asks for masks, but random play found no {env.mask_key} in an "
                f"observation or info. {hint or '`auto` waits for a late action_mask.'}"
            )
        layout.refusals.extend(self._unlike_orders(found))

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

    def _unlike_orders(self, found: Discovered) -> Iterator[str]:
        orders: dict[str, set[str]] = {name: set() for name in self._layout.all_policies}
        distinct = {
            (self._layout.mapping.policy_of(agent), id(space)): space
            for (kind, agent), space in found.spaces.items()
            if kind == "action" and agent is not None
        }
        for (name, _), space in distinct.items():
            orders[name].add(repr(mask_fields(space)))
        for name, policy in self._layout.policies.items():
            if policy.masked and len(orders[name]) > 1:
                yield (
                    f"The agents of policy {name} have the fields of their action spaces in "
                    "unlike orders, and so their masks. Declare them in one order."
                )


def _meets_a_mask(play: RandomPlay, steps: int) -> bool:
    return any(play.env.episode_stats.masks_seen for _ in islice(play, steps))
