"""`model.custom_inputs: raw`: the user's RLModule, given the environment's spaces and values."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.repeated_values import RepeatedValues
from torch import Tensor

from harness.envs.layout import PolicySpaces
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import Repeated
from harness.spaces.masks import MASKED_LOGIT
from harness.spaces.structure import Space, children

Batch = dict[str, Any]
_NESTED = "harness/nested_batch"


class RawModule(TorchRLModule, ValueFunctionAPI):
    """Takes flat rows and gives flat actions, as the samplers and the learner expect."""

    def __init__(self, module: Any, policy: PolicySpaces, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.module, self._policy = module, policy
        self._prepares_batch: bool | None = None
        """Whether the module's compute_values changes its batch. None until that has been seen."""
        self._order = policy.actions.rllib_order()
        self._own = {
            mode: _own_distribution(module, mode, policy.actions)
            for mode in ("inference", "exploration", "train")
        }

    def __getattr__(self, name: str) -> Any:
        """A callback may read the attributes of the user's module."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def get_initial_state(self) -> Any:
        return self.module.get_initial_state()

    def get_inference_action_dist_cls(self) -> Any:
        return self._own["inference"] or self.action_dist_cls

    def get_exploration_action_dist_cls(self) -> Any:
        return self._own["exploration"] or self.action_dist_cls

    def get_train_action_dist_cls(self) -> Any:
        return self._own["train"] or self.action_dist_cls

    def _forward_inference(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._flat(self.module.forward_inference(self._nested(batch), **kwargs))

    def _forward_exploration(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._flat(self.module.forward_exploration(self._nested(batch), **kwargs))

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        # RLlib's learner passes one batch to compute_values, then to forward_train and to
        # compute_values again. Its own masking module relies on what the first call leaves there.
        nested = batch[_NESTED] = self._nested(batch)
        if self._prepares_batch is not False:
            before = {key: id(value) for key, value in nested.items()}
            with torch.no_grad():
                self.module.compute_values(nested)
            self._prepares_batch = before != {key: id(value) for key, value in nested.items()}
        return self._flat(self.module.forward_train(nested, **kwargs))

    def compute_values(self, batch: Batch, embeddings: Any = None) -> Tensor:
        nested = batch.pop(_NESTED, None) or self._nested(batch)
        return self.module.compute_values(nested, embeddings=embeddings)

    def _nested(self, batch: Batch) -> Batch:
        codec, rows = self._policy.observations, batch[Columns.OBS]
        leading = rows.shape[: rows.dim() - len(self.observation_space.shape)]
        encoded = codec.unflatten(rows.reshape(*leading, -1), torch.reshape, _repeated)
        nested = {key: value for key, value in batch.items() if key != _NESTED}
        nested[Columns.OBS] = _own_values(codec.space, encoded)
        if Columns.ACTIONS in batch:
            flat = batch[Columns.ACTIONS].reshape(*leading, -1)
            nested[Columns.ACTIONS] = _nested_actions(self._policy.actions, flat)
        return nested

    def _flat(self, outputs: Batch) -> Batch:
        flat = dict(outputs)
        if (logits := outputs.get(Columns.ACTION_DIST_INPUTS)) is not None:
            logits = logits.clamp(min=MASKED_LOGIT)
            flat[Columns.ACTION_DIST_INPUTS] = _reordered(logits, self._order)
        if Columns.ACTIONS in outputs:
            flat[Columns.ACTIONS] = _flat_actions(self._policy.actions, outputs[Columns.ACTIONS])
        return flat


def _own_distribution(module: Any, mode: str, codec: ActionCodec) -> type | None:
    """The module's distribution class, over flat actions. None where ours does the same."""
    try:
        theirs = getattr(module, f"get_{mode}_action_dist_cls")()
    except ValueError:  # RLlib has a default only for a Discrete and a Box.
        return None
    if theirs is (TorchDiagGaussian if codec.continuous_size else TorchCategorical):
        return None
    back = np.argsort(codec.rllib_order()).tolist()

    class OverFlatActions:
        def __init__(self, distribution: Any, leading: torch.Size) -> None:
            self.distribution, self._leading = distribution, leading

        @classmethod
        def from_logits(cls, logits: Tensor) -> "OverFlatActions":
            return cls(theirs.from_logits(_reordered(logits, back)), logits.shape[:-1])

        def to_deterministic(self) -> "OverFlatActions":
            return OverFlatActions(self.distribution.to_deterministic(), self._leading)

        def sample(self) -> Tensor:
            return _flat_actions(codec, self.distribution.sample())

        def logp(self, actions: Tensor) -> Tensor:
            nested = _nested_actions(codec, actions.reshape(*self._leading, -1))
            return self.distribution.logp(nested)

        def entropy(self) -> Tensor:
            return self.distribution.entropy()

        def kl(self, other: "OverFlatActions") -> Tensor:
            return self.distribution.kl(other.distribution)

    return OverFlatActions


def _reordered(logits: Tensor, order: list[int]) -> Tensor:
    is_needed = logits.shape[-1] == len(order) and order != sorted(order)
    return logits[..., order] if is_needed else logits


def _repeated(items: Any, present: Tensor, max_len: int) -> Any:
    return RepeatedValues(items, present.sum(-1).long(), max_len)


def _own_values(space: Space, encoded: Any) -> Any:
    """One-hot parts as numbers again, and whole numbers in their own type."""
    if isinstance(space, Repeated):
        items = _own_values(space.child_space, encoded.values)
        return RepeatedValues(items, encoded.lengths, space.max_len)
    if fields := children(space):
        values = {key: _own_values(child, encoded[key]) for key, child in fields.items()}
        return values if isinstance(space, spaces.Dict) else tuple(values.values())
    if isinstance(space, spaces.Discrete):
        return encoded.argmax(-1) + int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        parts = zip(encoded.split(space.nvec.ravel().tolist(), -1), space.start.flat, strict=True)
        picks = torch.stack([part.argmax(-1) + int(start) for part, start in parts], -1)
        return picks.reshape(*picks.shape[:-1], *space.shape)
    is_float = np.issubdtype(space.dtype, np.floating)
    return encoded if is_float else encoded.to(getattr(torch, np.dtype(space.dtype).name))


def _nested_actions(codec: ActionCodec, flat: Tensor) -> Any:
    """As in RLlib, a discrete part counts from 0, and [-1, 1] spans a continuous one's bounds."""

    def nest(space: Space, leaves: Iterator[Tensor]) -> Any:
        values = {key: nest(child, leaves) for key, child in children(space).items()}
        if not values:
            return next(leaves)
        return values if isinstance(space, spaces.Dict) else tuple(values.values())

    leaves = []
    for part in codec.parts():
        values = flat[..., part.columns].reshape((*flat.shape[:-1], *part.shape))
        leaves.append(values.long() if part.is_discrete else values)
    return nest(codec.space, iter(leaves))


def _flat_actions(codec: ActionCodec, actions: Any) -> Tensor:
    dtype, columns = torch.float32 if codec.continuous_size else torch.int64, []
    for part in sorted(codec.parts(), key=lambda part: part.columns.start):
        values = reduce(getitem, part.path, actions)
        columns.append(
            values.reshape(*values.shape[: values.dim() - len(part.shape)], -1).to(dtype)
        )
    flat = torch.cat(columns, -1)
    return flat if codec.flat_space.shape else flat.squeeze(-1)
