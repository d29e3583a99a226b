"""An RLModule's forward pass on NumPy rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy

from harness.backends.torch.distribution import FlatDistribution
from harness.backends.torch.network import Network
from harness.envs.layout import PolicyLayout
from harness.sampling.acting import Chooser, Decision


class Actor:
    def __init__(self, module: Any, layout: PolicyLayout, rng: np.random.Generator) -> None:
        self._module, self._choose = module.eval(), Chooser(layout.actions, rng)
        self._structure = module.get_initial_state()
        self.initial_state = [convert_to_numpy(part) for part in tree.flatten(self._structure)]
        # A recurrent module wants a time axis.
        self._shape = (1,) * bool(self.initial_state) + layout.flat_space.shape
        self._uses_ours = issubclass(module.get_exploration_action_dist_cls(), FlatDistribution)

    @torch.no_grad()
    def act(self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool) -> Decision:
        module, count = self._module, len(rows)
        batch = {Columns.OBS: torch.from_numpy(rows).reshape(count, *self._shape)}
        if state:
            parts = [torch.from_numpy(part) for part in state]
            batch[Columns.STATE_IN] = tree.unflatten_as(self._structure, parts)
        if isinstance(module, Network):
            outputs = module._forward(batch)
        else:
            outputs = (module.forward_exploration if explore else module.forward_inference)(batch)
        values = module.compute_values(batch, embeddings=outputs.get(Columns.EMBEDDINGS))
        after = [part.numpy() for part in tree.flatten(outputs[Columns.STATE_OUT])] if state else []
        logits = outputs.get(Columns.ACTION_DIST_INPUTS, torch.zeros(count, 0)).reshape(count, -1)
        if self._uses_ours and Columns.ACTIONS not in outputs:
            actions, logp = self._choose(logits.numpy(), explore)
        else:
            actions, logp = self._as_module_chooses(outputs, logits, explore)
        return Decision(actions, logp, logits.numpy(), values.reshape(count).numpy(), after)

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
