"""The distribution of a flat action: independent categoricals, then a diagonal Gaussian."""

from functools import cached_property, reduce
from operator import add

from harness.models.actor import HALF_LOG_TWO_PI, LOG_STD_LIMIT
from harness.models.ops import Array, Ops
from harness.spaces.actions import ActionCodec


class Distribution:
    """Its results have one number for each row, on their last axis."""

    def __init__(self, ops: Ops, codec: ActionCodec, logits: Array) -> None:
        self._ops, self._sizes = ops, codec.discrete_sizes
        self._reals = [codec.continuous_size] if codec.continuous_size else []
        parts = ops.split(logits, self._sizes + 2 * self._reals, -1)
        self.log_probs = [ops.log_softmax(part) for part in parts[: len(self._sizes)]]
        self.mean: Array = None
        if self._reals:
            self.mean, self.log_std = parts[-2], ops.clip(parts[-1], -LOG_STD_LIMIT, LOG_STD_LIMIT)

    @cached_property
    def _probs(self) -> list[Array]:
        return [self._ops.exp(each) for each in self.log_probs]

    def logp(self, actions: Array) -> Array:
        ops = self._ops
        parts = ops.split(ops.cast(actions), [1] * len(self._sizes) + self._reals, -1)
        picks = zip(parts, self._sizes, self.log_probs, strict=False)
        terms = [ops.one_hot(pick, size) * log_probs for pick, size, log_probs in picks]
        if self._reals:
            noise = (parts[-1] - self.mean) / ops.exp(self.log_std)
            terms.append(-0.5 * noise * noise - self.log_std - HALF_LOG_TWO_PI)
        return self._total(terms)

    def entropy(self) -> Array:
        terms = [p * log_p for p, log_p in zip(self._probs, self.log_probs, strict=True)]
        if self._reals:
            terms.append(-0.5 - HALF_LOG_TWO_PI - self.log_std)
        return -self._total(terms)

    def kl(self, other: "Distribution") -> Array:
        ops, parts = self._ops, zip(self._probs, self.log_probs, other.log_probs, strict=True)
        terms = [probs * (ours - theirs) for probs, ours, theirs in parts]
        if self._reals:
            gap = (self.mean - other.mean) / ops.exp(other.log_std)
            log_ratio = self.log_std - other.log_std
            terms.append(0.5 * (ops.exp(2 * log_ratio) + gap * gap - 1) - log_ratio)
        return self._total(terms)

    def _total(self, terms: list[Array]) -> Array:
        return reduce(add, (self._ops.sum(term, -1) for term in terms))
