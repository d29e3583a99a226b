"""The distribution of a flat action: independent categoricals, then a diagonal Gaussian."""

from typing import Any

import torch
from ray.rllib.core.distribution.distribution import Distribution
from torch import Tensor

from harness.models.actor import HALF_LOG_TWO_PI, LOG_STD_LIMIT
from harness.spaces.actions import ActionCodec


class FlatDistribution(Distribution):
    """RLlib has none that mixes discrete and continuous parts in a row, and its own are slower."""

    def __init__(self, codec: ActionCodec, logits: Tensor) -> None:
        self._codec, self._batch_shape, self._explore = codec, logits.shape[:-1], True
        sizes = codec.discrete_sizes + [codec.continuous_size] * 2 * bool(codec.continuous_size)
        parts = list(logits.split(sizes, dim=-1)) if len(sizes) > 1 else [logits]
        # Options go on the first axis: a softmax over a short last axis is slow on the CPU.
        discrete = parts[: len(codec.discrete_sizes)]
        self._log_probs = [part.movedim(-1, 0).log_softmax(0) for part in discrete]
        if codec.continuous_size:
            self._mean, self._log_std = parts[-2], parts[-1].clamp(-LOG_STD_LIMIT, LOG_STD_LIMIT)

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
        picks = []
        for log_probs in self._log_probs:
            gumbel_noise = -torch.empty_like(log_probs).exponential_().log()
            picks.append((log_probs + gumbel_noise * self._explore).argmax(0)[..., None])
        if not self._codec.continuous_size:
            return torch.cat(picks, dim=-1).squeeze(-1)
        noise = torch.randn_like(self._mean) * self._explore
        return torch.cat([*picks, self._mean + self._log_std.exp() * noise], dim=-1)

    rsample = sample

    def logp(self, value: Tensor, **kwargs: Any) -> Tensor:
        actions = value.reshape(*self._batch_shape, self._codec.width)
        terms = [
            log_probs.gather(0, actions[None, ..., index].long())[0]
            for index, log_probs in enumerate(self._log_probs)
        ]
        if self._codec.continuous_size:
            noise = (actions[..., len(self._log_probs) :] - self._mean) / self._log_std.exp()
            terms.append(-(0.5 * noise.square() + self._log_std + HALF_LOG_TWO_PI).sum(-1))
        return _sum(terms)

    def entropy(self, **kwargs: Any) -> Tensor:
        terms = [-(log_probs.exp() * log_probs).sum(0) for log_probs in self._log_probs]
        if self._codec.continuous_size:
            terms.append((self._log_std + 0.5 + HALF_LOG_TWO_PI).sum(-1))
        return _sum(terms)

    def kl(self, other: Any, **kwargs: Any) -> Tensor:
        pairs = zip(self._log_probs, other._log_probs, strict=True)
        terms = [(ours.exp() * (ours - theirs)).sum(0) for ours, theirs in pairs]
        if self._codec.continuous_size:
            gap = (self._mean - other._mean) / other._log_std.exp()
            log_ratio = self._log_std - other._log_std
            terms.append((0.5 * ((2 * log_ratio).exp() + gap.square() - 1) - log_ratio).sum(-1))
        return _sum(terms)


def _sum(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
