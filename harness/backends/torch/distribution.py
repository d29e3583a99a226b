"""Our distribution of a flat action, with the interface that an RLModule's has."""

from typing import Any

from ray.rllib.core.distribution import distribution as rllib
from torch import Tensor

from harness.backends.torch.ops import ops, sample
from harness.models.distribution import Distribution
from harness.spaces.actions import ActionCodec


class FlatDistribution(rllib.Distribution):
    """RLlib has none that mixes discrete and continuous parts in a row, and its own are slower."""

    def __init__(self, codec: ActionCodec, logits: Tensor) -> None:
        self._codec, self._batch_shape, self._explore = codec, logits.shape[:-1], True
        self._own = Distribution(ops, codec, logits)

    @classmethod
    def from_logits(cls, logits: Tensor, *, codec: ActionCodec, **_: Any) -> "FlatDistribution":
        return cls(codec, logits)

    @staticmethod
    def required_input_dim(space: Any, *, codec: ActionCodec, **_: Any) -> int:
        return codec.logits

    def to_deterministic(self) -> "FlatDistribution":
        self._explore = False
        return self

    def sample(self, **kwargs: Any) -> Tensor:
        actions = sample(self._own, explore=self._explore)
        return actions if self._codec.continuous_size else actions.squeeze(-1)

    rsample = sample

    def logp(self, value: Tensor, **kwargs: Any) -> Tensor:
        return self._own.logp(value.reshape(*self._batch_shape, self._codec.width))[..., 0]

    def entropy(self, **kwargs: Any) -> Tensor:
        return self._own.entropy()[..., 0]

    def kl(self, other: Any, **kwargs: Any) -> Tensor:
        return self._own.kl(other._own)[..., 0]
