"""The distribution of our flat actions, in the interface that RLlib's losses call."""

import math
from typing import Any

import torch
from ray.rllib.core.distribution.distribution import Distribution
from torch import Tensor

from harness.spaces.actions import ActionCodec

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class FlatDistribution(Distribution):
    """RLlib has none that mixes choices and reals in a row, and its own are slow to build."""

    codec: ActionCodec
    _greedy = False

    def __init__(self, logits: Tensor) -> None:
        sizes = self.codec.discrete_sizes + [self.codec.continuous_size] * 2 * bool(
            self.codec.continuous_size
        )
        pieces = list(logits.split(sizes, dim=-1)) if len(sizes) > 1 else [logits]
        scores = pieces[: len(self.codec.discrete_sizes)]
        self._batch_shape = logits.shape[:-1]
        # Options go on the first axis: a softmax over a short last axis is slow on the CPU.
        self._logs = [part.movedim(-1, 0).log_softmax(0) for part in scores]
        if self.codec.continuous_size:
            self._mean, self._log_std = pieces[-2:]

    @classmethod
    def of(cls, codec: ActionCodec) -> type:
        return type(cls.__name__, (cls,), {"codec": codec})

    @classmethod
    def from_logits(cls, logits: Tensor, **kwargs: Any) -> "FlatDistribution":
        return cls(logits)

    @staticmethod
    def required_input_dim(space: Any, **kwargs: Any) -> int:
        return ActionCodec(space).logits

    def to_deterministic(self) -> "FlatDistribution":
        self._greedy = True
        return self

    def sample(self, **kwargs: Any) -> Tensor:
        noisy = not self._greedy
        gumbels = (-torch.empty_like(logs).exponential_().log() * noisy for logs in self._logs)
        picks = [
            (logs + g).argmax(0)[..., None] for logs, g in zip(self._logs, gumbels, strict=True)
        ]
        if not self.codec.continuous_size:
            return torch.cat(picks, dim=-1).squeeze(-1)
        reals = self._mean + self._log_std.exp() * torch.randn_like(self._mean) * noisy
        return torch.cat([*picks, reals], dim=-1)

    rsample = sample

    def logp(self, value: Tensor, **kwargs: Any) -> Tensor:
        rows = value.reshape(*self._batch_shape, self.codec.width)
        terms = [logs.gather(0, rows[None, ..., i].long())[0] for i, logs in enumerate(self._logs)]
        if self.codec.continuous_size:
            noise = (rows[..., len(self._logs) :] - self._mean) / self._log_std.exp()
            terms.append(-(0.5 * noise.square() + self._log_std + _HALF_LOG_TAU).sum(-1))
        return _total(terms)

    def entropy(self, **kwargs: Any) -> Tensor:
        terms = [-(logs.exp() * logs).sum(0) for logs in self._logs]
        if self.codec.continuous_size:
            terms.append((self._log_std + 0.5 + _HALF_LOG_TAU).sum(-1))
        return _total(terms)

    def kl(self, other: Any, **kwargs: Any) -> Tensor:
        pairs = zip(self._logs, other._logs, strict=True)
        terms = [(ours.exp() * (ours - theirs)).sum(0) for ours, theirs in pairs]
        if self.codec.continuous_size:
            gap = (self._mean - other._mean) / other._log_std.exp()
            log_ratio = self._log_std - other._log_std
            terms.append((0.5 * ((2 * log_ratio).exp() + gap.square() - 1) - log_ratio).sum(-1))
        return _total(terms)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
