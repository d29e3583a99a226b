"""An RLModule in the form that the learner takes."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.apis.target_network_api import TARGET_NETWORK_ACTION_DIST_INPUTS
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.backends.torch.built_in import BuiltInModule
from harness.backends.torch.device import TorchDevice
from harness.backends.torch.distribution import FlatDistribution
from harness.backends.torch.module import DropoutWatcher, has_recurrent_dropout, without_dropout
from harness.backends.torch.ops import ops as torch_ops
from harness.learning.custom import CustomNetwork
from harness.learning.framework_learner import FrameworkLearner
from harness.learning.networks import TARGET, WEIGHTS, Forward, Loss
from harness.learning.step import SEQ_LENS
from harness.models.distribution import Distribution
from harness.models.network import Lengths
from harness.models.ops import Inputs, Ops
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import ACTIONS, ADVANTAGES, LOGITS, OBS, VALUE_TARGETS, VALUES
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.pixels import PIXELS


def learner_of(module: Any, spec: TrialSpec, policy: str) -> FrameworkLearner:
    device = TorchDevice(next(module.parameters()).device)
    return FrameworkLearner(spec, [policy], ModuleNetwork(module, spec, policy, device), device)


class ModuleNetwork(CustomNetwork):
    def __init__(self, module: Any, spec: TrialSpec, policy: str, device: TorchDevice) -> None:
        self._state_structure = module.get_initial_state()
        parts = len(tree.flatten(self._state_structure)) if self._state_structure else 0
        super().__init__(spec, policy, device, parts)
        self.module, self.has_dropout = module, has_recurrent_dropout(module)
        precision = spec.experiment.settings_of(policy).training.precision
        if isinstance(module, BuiltInModule):
            self.spec, module.precision = module.spec, precision
        self._has_autocast = precision != "float32" and not self.spec

        self._pairs: list[tuple[nn.Module, nn.Module]] = []
        """Each part of the module that has a target, with that target."""
        self.target: nn.Module = nn.ModuleList()
        if spec.experiment.algorithm == "APPO" and isinstance(module, TargetNetworkAPI):
            module.make_target_networks()
            self._pairs = module.get_target_network_pairs()
            self.target = nn.ModuleList(target for _, target in self._pairs)
        elif spec.experiment.algorithm == "APPO":
            self.target = copy.deepcopy(module).requires_grad_(False)
            self._pairs = [(module, self.target)]
        for layer in self.target.modules():
            if isinstance(layer, nn.RNNBase):
                # A copy's weights are scattered, and cuDNN would gather them at every call.
                layer.flatten_parameters()
        self._trained = [each for each in module.parameters() if each.requires_grad]
        self.shapes = [tuple(each.shape) for each in self._trained]
        self.has_statistics = next(module.buffers(), None) is not None

    def learning(self) -> AbstractContextManager[Any]:
        return without_dropout(self.module)

    def forward(self, ops: Ops, inputs: Inputs, lengths: Lengths, part: str = WEIGHTS) -> Forward:
        return _Pass(self, self._batch(inputs, lengths), inputs.get(MASK), part == TARGET)

    def gradient(
        self, ops: Ops, inputs: Inputs, lengths: Lengths, loss: Loss
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            total, stats = loss(self.forward(ops, inputs, lengths))
            total.sum().backward()
        parts = []
        for each in self._trained:
            gradient = torch.zeros_like(each) if each.grad is None else each.grad
            parts.append((gradient.to_dense() if gradient.is_sparse else gradient).flatten())
        return torch.cat(parts).float()[None], stats.detach()

    def moved(self, inputs: Inputs, change: Tensor) -> dict[str, Tensor]:
        parts = change[0].split([each.numel() for each in self._trained])
        for each, part in zip(self._trained, parts, strict=True):
            if each.grad is not None:  # Momentum must not move a layer that has been frozen.
                each.sub_(part.view_as(each))
            each.grad = None
        return {}

    def states_after(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Tensor]:
        """One step at a time, as the actor does: forward_train need not return a state."""
        batch = self._batch(inputs, lengths)
        state = batch[Columns.STATE_IN]
        for step in range(lengths.time_steps):
            rows = {key: batch[key][:, step : step + 1] for key in batch.keys() & self.row_shapes}
            outputs = self.module.forward_exploration(rows | {Columns.STATE_IN: state})
            state = outputs[Columns.STATE_OUT]
        return dict(zip(self.state_keys, tree.flatten(state), strict=True))

    def update_statistics(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Tensor]:
        with without_dropout(self.module, update_statistics=True):
            self.forward(ops, inputs, lengths).values()
        return {}

    def get(self, part: str, policy: int) -> Arrays:
        return {key: each.detach().cpu().numpy().copy() for key, each in self._of(part).items()}

    def set(self, part: str, policy: int, arrays: Arrays) -> None:
        if missing := self._of(part).keys() - arrays.keys():
            raise ValueError(f"it lacks {min(missing)}")
        module = self.target if part == TARGET else self.module
        module.load_state_dict(
            module.state_dict() | {k: torch.tensor(v) for k, v in arrays.items()}
        )

    def update_target(self, taus: np.ndarray) -> None:
        tau = float(taus[0])
        for trained, target in self._pairs:
            targets = target.state_dict()
            for key, value in trained.state_dict().items():
                mixes = tau < 1 and value.is_floating_point()
                targets[key].copy_(targets[key].lerp(value, tau) if mixes else value)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context for a call of the module. The pass for the values looks out for dropout."""
        with ExitStack() as stack:
            if self._has_autocast:
                stack.enter_context(torch.autocast(self._trained[0].device.type, torch.bfloat16))
                stack.enter_context(_RecurrentInFloat32())
            watcher = DropoutWatcher()
            if not torch.is_grad_enabled():
                stack.enter_context(watcher)
            yield
        self.has_dropout |= watcher.has_seen_dropout

    def _of(self, part: str) -> dict[str, Tensor]:
        """A module's own target network is a submodule, which only the learner's copy has."""
        targets: dict[str, Tensor] = self.target.state_dict(keep_vars=True)
        if part == TARGET:
            return targets
        state, left_out = self.module.state_dict(keep_vars=True), {*map(id, targets.values())}
        return {key: each for key, each in state.items() if id(each) not in left_out}

    def _batch(self, inputs: Inputs, lengths: Lengths) -> dict[str, Any]:
        """As RLlib has it: by sequence and then by time, in the shapes of the module's spaces."""
        columns = {key: inputs[key] for key in inputs.keys() & self.row_shapes}
        if PIXELS in inputs:
            columns[OBS] = self.spaces.pixel_scaler(inputs[OBS], inputs[PIXELS].float(), torch.cat)
        state = [columns.pop(key).reshape(-1, *self.row_shapes[key]) for key in self.state_keys]
        spaces = {OBS: self.module.observation_space, ACTIONS: self.module.action_space}
        shapes, batch = self.row_shapes | {key: each.shape for key, each in spaces.items()}, {}
        count, steps, device = inputs[OBS].shape[1], lengths.time_steps, inputs[OBS].device
        leading = (count // steps, steps) if state else (count,)
        for key, rows in columns.items():
            if state:
                rows = rows.reshape(*leading[::-1], rows.shape[-1]).transpose(0, 1).contiguous()
            batch[key] = rows.reshape(*leading, *shapes[key])
        if state:
            batch[Columns.STATE_IN] = tree.unflatten_as(self._state_structure, state)
            batch[Columns.SEQ_LENS] = inputs[SEQ_LENS][0, :, 0].int()
            batch[Columns.LOSS_MASK] = torch.arange(steps, device=device) < inputs[SEQ_LENS][0]
        else:
            batch[Columns.LOSS_MASK] = torch.ones(count, dtype=torch.bool, device=device)
        # forward_train may read these before they are known.
        for key in {VALUES, ADVANTAGES, VALUE_TARGETS} - batch.keys():
            batch[key] = torch.zeros(leading, device=device)
        return batch


class _Pass:
    def __init__(
        self, network: ModuleNetwork, batch: dict[str, Any], mask: Tensor | None, is_target: bool
    ) -> None:
        self._network, self._module, self._batch, self._mask = network, network.module, batch, mask
        self._leading, self._is_target = batch[Columns.LOSS_MASK].shape, is_target

    @cached_property
    def _outputs(self) -> dict[str, Any]:
        with self._network.running():
            if not self._is_target:
                return self._module.forward_train(self._batch)
            if isinstance(self._module, TargetNetworkAPI):
                outputs = self._module.forward_target(self._batch)
                return {LOGITS: outputs[TARGET_NETWORK_ACTION_DIST_INPUTS]}
            target: Any = self._network.target
            with without_dropout(target):
                return target.forward_train(self._batch)

    def logits(self) -> Tensor:
        logits, mask = self._by_time(self._outputs[LOGITS]), self._mask
        # A module's own distribution may take other inputs than a logit for each option.
        if mask is None or mask.shape != logits.shape:
            return logits
        return logits.where(mask, MASKED_LOGIT)

    def values(self) -> Tensor:
        embeddings = self._outputs.get(Columns.EMBEDDINGS)
        with self._network.running():
            return self._by_time(self._module.compute_values(self._batch, embeddings=embeddings))

    def distribution(self, logits: Tensor, *, is_behaviour: bool = False) -> Any:
        module, mode = self._module, "exploration" if is_behaviour else "train"
        kind = getattr(module, f"get_{mode}_action_dist_cls")()
        if issubclass(kind, FlatDistribution):
            return Distribution(torch_ops, self._network.spaces.actions, logits)
        return _Distribution(kind.from_logits(logits[0]), module.action_space.shape)

    def _by_time(self, outputs: Tensor) -> Tensor:
        if len(self._leading) > 1:
            outputs = outputs.reshape(*self._leading, -1).transpose(0, 1)
        return outputs.float().reshape(1, self._leading.numel(), -1)


class _Distribution:
    """A module's own distribution, with the learner's axes."""

    def __init__(self, own: Any, action_shape: tuple[int, ...]) -> None:
        self._own, self._action_shape = own, action_shape

    def logp(self, actions: Tensor) -> Tensor:
        return self._own.logp(actions.reshape(-1, *self._action_shape)).reshape(1, -1, 1)

    def entropy(self) -> Tensor:
        return self._own.entropy().reshape(1, -1, 1)

    def kl(self, other: "_Distribution") -> Tensor:
        return self._own.kl(other._own).reshape(1, -1, 1)


class _RecurrentInFloat32(TorchFunctionMode):
    """On a GPU, autocast would run an LSTM or a GRU in float16, whose gradients underflow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **kwargs or {})

        def widened(x: Any) -> Any:
            return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x

        with torch.autocast(args[0].device.type, enabled=False):
            return func(*tree.map_structure(widened, args), **kwargs or {})
