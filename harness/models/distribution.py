"""The distribution of a stacked network's action: categoricals, then a diagonal Gaussian."""

from functools import reduce
from operator import add

from harness.models.actor import HALF_LOG_TWO_PI, LOG_STD_LIMIT
from harness.models.ops import Array, Ops
from harness.spaces.actions import ActionCodec


class StackedDistribution:
    def __init__(self, ops: Ops, codec: ActionCodec, logits: Array) -> None:
        self._ops, self._sizes, self._continuous = ops, codec.discrete_sizes, codec.continuous_size
        parts = ops.split(logits, self._sizes + [self._continuous] * 2 * bool(self._continuous), -1)
        self._log_probs = [ops.log_softmax(part) for part in parts[: len(self._sizes)]]
        self._probs = [ops.exp(each) for each in self._log_probs]
        if self._continuous:
            self._mean, self._log_std = (
                parts[-2],
                ops.clip(parts[-1], -LOG_STD_LIMIT, LOG_STD_LIMIT),
            )

    def logp(self, actions: Array) -> Array:
        ops, widths = (
            self._ops,
            [1] * len(self._sizes) + [self._continuous] * bool(self._continuous),
        )
        parts = ops.split(actions, widths, -1)
        picks = zip(parts, self._sizes, self._log_probs, strict=False)
        terms = [ops.one_hot(pick, size) * log_probs for pick, size, log_probs in picks]
        if self._continuous:
            noise = (parts[-1] - self._mean) / ops.exp(self._log_std)
            terms.append(-0.5 * noise * noise - self._log_std - HALF_LOG_TWO_PI)
        return self._total(terms)

    def entropy(self) -> Array:
        terms = [p * log_p for p, log_p in zip(self._probs, self._log_probs, strict=True)]
        if self._continuous:
            terms.append(-0.5 - HALF_LOG_TWO_PI - self._log_std)
        return -self._total(terms)

    def kl(self, other: "StackedDistribution") -> Array:
        ops, parts = self._ops, zip(self._probs, self._log_probs, other._log_probs, strict=True)
        terms = [probs * (ours - theirs) for probs, ours, theirs in parts]
        if self._continuous:
            gap = (self._mean - other._mean) / ops.exp(other._log_std)
            log_ratio = self._log_std - other._log_std
            terms.append(0.5 * (ops.exp(2 * log_ratio) + gap * gap - 1) - log_ratio)
        return self._total(terms)

    def _total(self, terms: list[Array]) -> Array:
        return reduce(add, (self._ops.sum(term, -1) for term in terms))
