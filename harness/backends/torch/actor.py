"""Acts with an RLModule, and exports it. Actions are drawn on the CPU, wherever the module is."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy

from harness.backends.torch.device import to_device
from harness.backends.torch.distribution import FlatDistribution
from harness.envs.layout import PolicySpaces
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.errors import ConfigError, TrialError
from harness.models.actor import ActionSampler, ActorOutput, Extras
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, masked
from harness.spaces.pixels import PIXELS

_READ = {Columns.ACTION_DIST_INPUTS, Columns.ACTIONS, Columns.ACTION_LOGP, Columns.STATE_OUT}


class TorchActor:
    def __init__(
        self,
        module: Any,
        spaces: PolicySpaces,
        rng: np.random.Generator,
        *,
        is_lenient: bool = False,
    ) -> None:
        """A stored run `is_lenient`: its module may choose masked actions, as it always did."""
        self._is_lenient = is_lenient
        self._module, self._sample = module.eval(), ActionSampler(spaces.actions, rng)
        self._spaces, self._device = spaces, next(module.parameters(), torch.zeros(0)).device
        self._state_structure = module.get_initial_state()
        self.initial_state = [convert_to_numpy(s) for s in tree.flatten(self._state_structure)]
        time_axis = (1,) if self.initial_state else ()
        self._row_shape = time_axis + spaces.flat_space.shape
        distribution = module.get_exploration_action_dist_cls()
        self._has_own_distribution = not issubclass(distribution, FlatDistribution)

    @torch.no_grad()
    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        count, allowed = len(rows), extras.get(MASK)
        upload = partial(to_device, device=self._device)
        global_state = upload(extras[GLOBAL_STATE]) if GLOBAL_STATE in extras else None
        inputs = upload(rows)
        if PIXELS in extras:
            inputs = self._spaces.pixel_scaler(inputs, upload(extras[PIXELS]).float(), torch.cat)
        outputs = self.forward(inputs, map(upload, state), global_state, explore)
        if self._device.type != "cpu":
            outputs = tree.map_structure(
                torch.Tensor.cpu, {k: outputs[k] for k in _READ & {*outputs}}
            )
        after = [part.numpy() for part in tree.flatten(outputs[Columns.STATE_OUT])] if state else []
        logits = outputs.get(Columns.ACTION_DIST_INPUTS, torch.zeros(count, 0))
        logits = logits.reshape(count, -1).numpy()
        if not self._has_own_distribution and Columns.ACTIONS not in outputs:
            return ActorOutput(*self._sample(logits, explore, allowed), after)
        if allowed is not None and allowed.shape == logits.shape:
            logits = masked(logits, allowed)
        actions, logp = self._sample_as_rllib(outputs, torch.from_numpy(logits), explore)
        if allowed is not None and not self._is_lenient:
            refuse_masked_actions(actions, allowed, self._spaces.actions)
        return ActorOutput(actions, logp, logits, after)

    def forward(
        self, rows: Any, state: Iterable[Any], global_state: Any, explore: bool
    ) -> dict[str, Any]:
        """The module's outputs for one step."""
        module, batch = self._module, {Columns.OBS: rows.reshape(-1, *self._row_shape)}
        if self.initial_state:
            batch[Columns.STATE_IN] = tree.unflatten_as(self._state_structure, list(state))
        if global_state is not None:
            batch[GLOBAL_STATE] = global_state
        return (module.forward_exploration if explore else module.forward_inference)(batch)

    def _sample_as_rllib(
        self, outputs: dict[str, Any], logits: Any, explore: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The module's own actions, or else a sample of its own distribution."""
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


class ModuleModel:
    def __init__(self, module: Any, spec: TrialSpec, policy: str) -> None:
        self.module, self._spaces, self._name = module, spec.layout.policies[policy], policy
        self._is_lenient = spec.experiment.env.is_lenient

    def set_weights(self, weights: Arrays) -> None:
        self.module.load_state_dict({key: torch.tensor(each) for key, each in weights.items()})

    def make_actor(self, rng: np.random.Generator) -> TorchActor:
        return TorchActor(self.module, self._spaces, rng, is_lenient=self._is_lenient)

    def to_onnx(self, path: Path) -> None:
        actor = TorchActor(self.module, self._spaces, np.random.default_rng())
        state = [torch.from_numpy(np.stack([part, part])) for part in actor.initial_state]
        example = torch.zeros(2, self._spaces.size), *state
        graph = _OnnxGraph(self.module, actor, self._spaces.critic_inputs).eval()
        if Columns.ACTION_DIST_INPUTS not in graph.outputs(*example):
            raise ConfigError(
                f"The module of policy {self._name} gives actions and no logits, so an export "
                "cannot describe it."
            )
        inputs = ["rows", *(f"state_in_{n}" for n in range(len(state)))]
        outputs = ["logits", *(f"state_out_{n}" for n in range(len(state)))]
        # This is the older, tracing exporter. The newer one needs another package.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph,
                example,
                str(path),
                dynamo=False,
                opset_version=17,
                input_names=inputs,
                output_names=outputs,
                dynamic_axes={name: {0: "agents"} for name in inputs + outputs},
            )


class _OnnxGraph(torch.nn.Module):
    def __init__(self, module: Any, actor: TorchActor, critic_inputs: int) -> None:
        super().__init__()
        self.module, self._actor, self._critic_inputs = module, actor, critic_inputs

    def outputs(self, rows: Any, *state: Any) -> dict[str, Any]:
        global_state = (
            rows.new_zeros((rows.shape[0], self._critic_inputs)) if self._critic_inputs else None
        )
        return self._actor.forward(rows, state, global_state, explore=False)

    def forward(self, rows: Any, *state: Any) -> tuple[Any, ...]:
        outputs = self.outputs(rows, *state)
        after = tree.flatten(outputs[Columns.STATE_OUT]) if state else []
        return outputs[Columns.ACTION_DIST_INPUTS].reshape(rows.shape[0], -1), *after


def refuse_masked_actions(actions: np.ndarray, allowed: np.ndarray, codec: ActionCodec) -> None:
    """A mask cannot restrict a module that chooses in its own way, so its choice is checked."""
    picks = actions.reshape(len(allowed), -1)[:, : len(codec.discrete_sizes)].astype(np.int64)
    if not np.take_along_axis(allowed, picks + codec.offsets, axis=1).all():
        raise TrialError(
            "model.custom chose an action that the action mask forbids. Return only "
            "action_dist_inputs, with a logit for each option, or apply the mask in the module. "
            "To ignore masks, write env.action_mask: false."
        )
