"""An RLModule's forward pass on NumPy rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy

from harness.backends.torch.distribution import FlatDistribution
from harness.backends.torch.network import Network
from harness.envs.spec import PolicySpaces
from harness.envs.vector.global_state import VIEW
from harness.sampling.actor import ActionSampler, ActorOutput, Extras
from harness.spaces.masks import MASK, masked


class Actor:
    ignores_masks = False
    """Whether the module has turned out to choose its own actions, which no mask can bind."""

    def __init__(self, module: Any, layout: PolicySpaces, rng: np.random.Generator) -> None:
        self._module, self._choose = module.eval(), ActionSampler(layout.actions, rng)
        self._structure = module.get_initial_state()
        self.initial_state = [convert_to_numpy(part) for part in tree.flatten(self._structure)]
        # A recurrent module wants a time axis.
        self._shape = (1,) * bool(self.initial_state) + layout.flat_space.shape
        distribution = module.get_exploration_action_dist_cls()
        self._uses_ours = issubclass(distribution, FlatDistribution)

    @torch.no_grad()
    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        count, allowed = len(rows), extras.get(MASK)
        view = torch.from_numpy(extras[VIEW]) if VIEW in extras else None
        batch, outputs = self.run(
            torch.from_numpy(rows), map(torch.from_numpy, state), view, explore
        )
        values = self._module.compute_values(batch, embeddings=outputs.get(Columns.EMBEDDINGS))
        after = [part.numpy() for part in tree.flatten(outputs[Columns.STATE_OUT])] if state else []
        logits = outputs.get(Columns.ACTION_DIST_INPUTS, torch.zeros(count, 0))
        logits = logits.reshape(count, -1).numpy()
        if self._uses_ours and Columns.ACTIONS not in outputs:
            actions, logp, logits = self._choose(logits, explore, allowed)
        else:
            if allowed is not None and (
                Columns.ACTIONS in outputs or allowed.shape != logits.shape
            ):
                # The loss must not mask what the module was free to choose.
                allowed[:], allowed, self.ignores_masks = True, None, True
            logits = masked(logits, allowed)
            actions, logp = self._as_module_chooses(outputs, torch.from_numpy(logits), explore)
        return ActorOutput(actions, logp, logits, values.reshape(count).numpy(), after)

    def run(
        self, rows: Any, state: Iterable[Any], view: Any, explore: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The module's inputs and outputs for one step."""
        module, batch = self._module, {Columns.OBS: rows.reshape(-1, *self._shape)}
        if self.initial_state:
            batch[Columns.STATE_IN] = tree.unflatten_as(self._structure, list(state))
        if view is not None:
            batch[VIEW] = view
        if isinstance(module, Network):
            return batch, module._forward(batch)
        return batch, (module.forward_exploration if explore else module.forward_inference)(batch)

    def _as_module_chooses(
        self, outputs: dict[str, Any], logits: Any, explore: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        count, actions = len(logits), outputs.get(Columns.ACTIONS)
        if actions is None and explore:
            actions = self._module.get_exploration_action_dist_cls().from_logits(logits).sample()
        elif actions is None:
            distribution = self._module.get_inference_action_dist_cls().from_logits(logits)
            actions = distribution.to_deterministic().sample()
        logp = outputs.get(Columns.ACTION_LOGP, None if explore else torch.zeros(count))
        if logp is None:
            distribution = self._module.get_exploration_action_dist_cls().from_logits(logits)
            logp = distribution.logp(actions.reshape(count, *self._module.action_space.shape))
        return actions.reshape(count, -1).numpy(), logp.reshape(count).numpy()
