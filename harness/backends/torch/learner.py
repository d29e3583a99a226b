"""One policy's gradient steps. The batch goes to the device once for all of them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns as RLlibColumns
from torch import Tensor

from harness.backends.torch import ops
from harness.backends.torch.adam import Adam
from harness.backends.torch.cuda_graph import GraphedSteps, Step
from harness.backends.torch.module import DropoutWatcher, has_recurrent_dropout, without_dropout
from harness.backends.torch.network import Network
from harness.backends.torch.target_network import TargetNetwork
from harness.backends.torch.tensors import (
    device_name,
    single_threaded,
    to_arrays,
    to_device,
    to_tensors,
)
from harness.learning.interfaces import LOSS_STATS, Coefficients
from harness.learning.losses import Losses, PolicyOutputs, appo_loss, ppo_loss
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.models.size import size_of
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import (
    ACTIONS,
    ADVANTAGES,
    LOGITS,
    OBS,
    REWARDS,
    STORE_ROW,
    TARGET_LOGITS,
    TARGET_LOGP,
    TERMINATED,
    TRUNCATED,
    VALUE_TARGETS,
    VALUES,
    Columns,
)
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.pixels import PIXELS

_UNREAD_BY_BUILT_IN = {REWARDS, TERMINATED, TRUNCATED, VALUES}
_APPROX_KL = LOSS_STATS.index("approx_kl")
_SMALL_PASS = 1_000_000
"""Below this product of weights and rows, waking more threads costs more than it saves."""


class TorchLearner:
    stack = None

    def __init__(self, module: Any, spec: TrialSpec, policy: str) -> None:
        self.module, self.has_dropout = module, has_recurrent_dropout(module)
        self._training = spec.experiment.settings_of(policy).training
        self._target = TargetNetwork(module) if spec.experiment.algorithm == "APPO" else None
        self._parameters = [each for each in module.parameters() if each.requires_grad]
        self._weight_count = sum(each.numel() for each in self._parameters)
        self._optimizer, self._steps = Adam(self._parameters), 0
        self._is_built_in = isinstance(module, Network)
        model = spec.experiment.settings_of(policy).model
        self.max_seq_len = None if self._is_built_in else model.max_seq_len
        self._spaces = spec.layout.policies[policy]
        self.graphs: GraphedSteps | None = None
        # A custom module's Python may do something else at each step, which a graph would miss.
        if spec.paths.compiles_on_gpu and self._is_built_in and self._parameters[0].is_cuda:
            numbers = self._spaces.size + size_of(module.spec).activations
            self.graphs = GraphedSteps(numbers * torch.float32.itemsize)

    @property
    def fast_path_failure(self) -> str | None:
        return self.graphs.failure if self.graphs else None

    @torch.no_grad()
    def evaluate(self, batch: TrainBatch) -> Columns:
        inputs = self._module_inputs(*self._upload(batch))
        with self._threads_for(batch.mask.size), without_dropout(self.module):
            forward = {} if self._is_built_in else self._custom_forward(inputs)
            outputs = {VALUES: self._values(inputs, forward)}
            if self._target:
                with self._autocast():
                    logits = self._target.logits(inputs).float()
                logits = outputs[TARGET_LOGITS] = _masked(logits, inputs)
                distribution = self.module.get_train_action_dist_cls().from_logits(logits)
                outputs[TARGET_LOGP] = distribution.logp(inputs[ACTIONS])
        return to_arrays(outputs)

    @torch.no_grad()
    def states_after(self, batch: TrainBatch) -> list[np.ndarray]:
        # One step at a time, as the actor does: forward_train need not return a state.
        inputs = self._module_inputs(*self._upload(batch))
        state = inputs[RLlibColumns.STATE_IN]
        with self._threads_for(len(batch.mask)), without_dropout(self.module):
            for step in range(batch.mask.shape[1]):
                rows = {
                    key: inputs[key][:, step : step + 1] for key in inputs.keys() & batch.columns
                }
                outputs = self.module.forward_exploration(rows | {RLlibColumns.STATE_IN: state})
                state = outputs[RLlibColumns.STATE_OUT]
        return [part.cpu().numpy() for part in tree.flatten(state)]

    def update(
        self, batch: TrainBatch, minibatches: Minibatches, coefficients: Coefficients
    ) -> dict[str, float]:
        (tensors, store), before = self._upload(batch), self._steps
        indices, weights = (to_device(array, self._parameters[0].device) for array in minibatches)

        def minibatch(chosen: Tensor) -> dict[str, Any]:
            taken = {key: values.index_select(0, chosen) for key, values in tensors.items()}
            return self._module_inputs(taken, store)

        def step(chosen: Tensor, row_weights: Tensor) -> Tensor:
            return self._gradient_step(minibatch(chosen), row_weights, coefficients)

        def all_steps(step: Step) -> list[Tensor]:
            stats: list[Tensor] = []
            for arguments in zip(indices, weights, strict=True):
                stats.append(step(*arguments))
                self._steps = before + len(stats)
                if self._has_passed_target_kl(stats, len(indices)):
                    break
            return stats

        self._optimizer.lr = coefficients.lr
        with self._threads_for(minibatches.weights[0].size):
            with without_dropout(self.module):
                if self.graphs:
                    state = self._optimizer.by_kind()
                    stats = self.graphs.run(all_steps, step, (indices, weights), state)
                else:
                    stats = all_steps(step)
            if not self._is_built_in and next(self.module.buffers(), None) is not None:
                with torch.no_grad(), without_dropout(self.module, update_statistics=True):
                    for inputs in map(minibatch, indices):
                        self._values(inputs, self._forward(inputs))
        return dict(zip(LOSS_STATS, torch.stack(stats).mean(0).tolist(), strict=True))

    def loss(self, inputs: dict[str, Any], weights: Tensor, coefficients: Coefficients) -> Losses:
        module, forward = self.module, self._forward(inputs)
        distribution_class = module.get_train_action_dist_cls()
        distribution = distribution_class.from_logits(_masked(forward[LOGITS].float(), inputs))
        logp = distribution.logp(inputs[ACTIONS])
        if not self._training.use_kl_loss:
            kl = None
        elif self._target:
            kl = distribution_class.from_logits(inputs[TARGET_LOGITS]).kl(distribution)
        else:
            kl = (
                module.get_exploration_action_dist_cls()
                .from_logits(inputs[LOGITS])
                .kl(distribution)
            )
        outputs = PolicyOutputs(logp, self._values(inputs, forward), distribution.entropy(), kl)
        loss = appo_loss if self._target else ppo_loss
        shares = weights / weights.sum()
        return loss(
            ops, outputs, inputs, lambda x: (x * shares).sum(), self._training, coefficients
        )

    def gradient_steps(self) -> int:
        return self._steps

    def update_target(self, tau: float) -> None:
        if self._target:
            self._target.update(tau)

    def device(self) -> str:
        return device_name(self._parameters[0].device)

    def get_weights(self) -> Arrays:
        # A module's own target network is a submodule, which only the learner's copy has.
        targets = self._target.layers.state_dict(keep_vars=True) if self._target else {}
        target_ids = set(map(id, targets.values()))
        state = self.module.state_dict(keep_vars=True).items()
        return to_arrays({key: tensor for key, tensor in state if id(tensor) not in target_ids})

    def get_state(self) -> dict[str, Arrays]:
        state = {"weights": self.get_weights(), "optimizer": to_arrays(self._optimizer.state())}
        if self._target:
            state["target"] = to_arrays(self._target.layers.state_dict())
        return state

    def set_state(self, state: dict[str, Arrays]) -> None:
        if missing := self.get_weights().keys() - state["weights"].keys():
            raise ValueError(f"it lacks {min(missing)}")
        self.module.load_state_dict(self.module.state_dict() | to_tensors(state["weights"]))
        if self._target and "target" in state:
            self._target.layers.load_state_dict(to_tensors(state["target"]))
        else:
            self.update_target(1.0)
        self._optimizer.load(to_tensors(state.get("optimizer", {})))

    def _gradient_step(
        self, inputs: dict[str, Any], weights: Tensor, coefficients: Coefficients
    ) -> Tensor:
        losses = self.loss(inputs, weights, coefficients)
        losses.total.backward()
        if self._training.grad_clip:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._training.grad_clip)
        self._optimizer.step()
        return torch.stack(losses).detach()

    def _has_passed_target_kl(self, stats: list[Tensor], steps: int) -> bool:
        """It looks only between epochs, as reading a number makes the CPU wait for the GPU."""
        target, per_epoch = self._training.target_kl, steps // self._training.num_epochs
        if not target or self._target or len(stats) % per_epoch or len(stats) == steps:
            return False
        return float(torch.stack(stats[-per_epoch:])[:, _APPROX_KL].mean()) > target

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._autocast():
            outputs: dict[str, Any] = self.module.forward_train(inputs)
        return outputs

    def _custom_forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The pass before the values, which may depend on what it computes."""
        # forward_train may read these, which are not known yet.
        for key in (VALUES, ADVANTAGES, VALUE_TARGETS):
            inputs[key] = torch.zeros_like(inputs[RLlibColumns.LOSS_MASK], dtype=torch.float32)
        with DropoutWatcher() as watcher:
            outputs = self._forward(inputs)
        self.has_dropout |= watcher.has_seen_dropout
        return outputs

    def _values(self, inputs: dict[str, Any], forward: dict[str, Any]) -> Tensor:
        embeddings = forward.get(RLlibColumns.EMBEDDINGS)
        with self._autocast():
            values = self.module.compute_values(inputs, embeddings=embeddings)
        return values.float().reshape(
            inputs[ACTIONS].shape[: 1 + (RLlibColumns.STATE_IN in inputs)]
        )

    def _upload(self, batch: TrainBatch) -> tuple[dict[Any, Tensor], dict[str, Tensor]]:
        """The columns, in which numbers key the parts of the state, and the store."""
        unread = _UNREAD_BY_BUILT_IN if self._is_built_in else ()
        arrays: dict[Any, Any] = {k: v for k, v in batch.columns.items() if k not in unread}
        arrays |= dict(enumerate(batch.states))
        if not self._is_built_in:
            arrays[RLlibColumns.LOSS_MASK] = batch.mask
            if batch.states:
                arrays[RLlibColumns.SEQ_LENS] = batch.mask.sum(axis=1, dtype="int32")
        device = self._parameters[0].device
        columns, store = (
            {k: to_device(v, device) for k, v in e.items()} for e in (arrays, batch.store)
        )
        return columns, store

    def _module_inputs(self, tensors: dict[Any, Any], store: dict[str, Tensor]) -> dict[str, Any]:
        """In the shapes of the module's spaces."""
        if store:
            rows = tensors.pop(STORE_ROW)
            tensors |= {key: values[rows] for key, values in store.items()}
        if PIXELS in store:
            pixels = tensors.pop(PIXELS).float()
            tensors[OBS] = self._spaces.pixel_scaler(tensors[OBS], pixels, torch.cat)
        module, leading = self.module, tensors[OBS].shape[: 1 + (0 in tensors)]
        for key, space in {OBS: module.observation_space, ACTIONS: module.action_space}.items():
            tensors[key] = tensors[key].reshape(*leading, *space.shape)
        if state := [tensors.pop(key) for key in list(tensors) if isinstance(key, int)]:
            tensors[RLlibColumns.STATE_IN] = tree.unflatten_as(module.get_initial_state(), state)
        return tensors

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._training.precision == "float32":
            return nullcontext()
        # A CUDA graph cannot use the cache of cast weights.
        return torch.autocast(self._parameters[0].device.type, torch.bfloat16, cache_enabled=False)

    def _threads_for(self, rows: int) -> AbstractContextManager[None]:
        return single_threaded() if self._weight_count * rows < _SMALL_PASS else nullcontext()


def _masked(logits: Tensor, inputs: dict[str, Any]) -> Tensor:
    """A module's own distribution may take other inputs than a logit for each option."""
    fits = MASK in inputs and inputs[MASK].shape[-1] == logits.shape[-1]
    return logits.where(inputs[MASK], MASKED_LOGIT) if fits else logits
