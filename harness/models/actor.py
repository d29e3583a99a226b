"""What sampling asks of a network, and how actions are drawn from a network's outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from harness.envs.vector.global_state import GLOBAL_STATE
from harness.errors import ConfigError, TrialError
from harness.runs.checkpoint import Arrays
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, masked

Extras = Mapping[str, np.ndarray]
"""A network's inputs besides the observation: the action mask and the global state."""

LOG_STD_LIMIT = 20.0
"""A Gaussian's log standard deviation is clamped to plus or minus this, as in RLlib."""
HALF_LOG_TWO_PI = 0.5 * float(np.log(2 * np.pi))
_MANY_DRAWS = 200


class ActorOutput(NamedTuple):
    actions: np.ndarray
    logp: np.ndarray
    logits: np.ndarray
    """With the action mask applied."""
    state: Sequence[np.ndarray] = ()

    def take(self, rows: np.ndarray) -> "ActorOutput":
        state = [part[rows] for part in self.state]
        return ActorOutput(self.actions[rows], self.logp[rows], self.logits[rows], state)


class Actor(Protocol):
    @property
    def initial_state(self) -> Sequence[np.ndarray]:
        """One agent's recurrent state before its first step. Empty for a feed-forward network."""

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        """Choose an action for each row of encoded observations."""


class ActingModel(Protocol):
    """One policy's network, for acting."""

    def set_weights(self, weights: Arrays) -> None:
        """Its actors use the new weights from then on."""

    def make_actor(self, rng: np.random.Generator) -> Actor: ...


class ExportedModel(ActingModel, Protocol):
    def to_onnx(self, path: Path) -> None:
        """From `rows` and `state_in_N` to `logits` and `state_out_N`, for any number of agents."""


@contextmanager
def explain_weight_mismatch(policy: str) -> Iterator[None]:
    """Turn a mismatch while loading weights into a ConfigError that names the policy."""
    try:
        yield
    except (ValueError, RuntimeError, LookupError) as error:
        raise ConfigError(
            f"The stored weights of policy {policy} do not fit its model, so the model's code or "
            f"settings or the environment's spaces have changed: {error!s:.400}"
        ) from None


class RandomActor:
    """Chooses uniformly among the allowed actions. Nothing learns from it, so its logp is 0."""

    initial_state: Sequence[np.ndarray] = ()

    def __init__(self, codec: ActionCodec, rng: np.random.Generator) -> None:
        self._codec, self._rng = codec, rng

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        zeros = np.zeros(len(rows), np.float32)
        return ActorOutput(self._codec.random(len(rows), self._rng, extras.get(MASK)), zeros, zeros)


class ZeroCriticInput:
    """Feeds zeros to a central critic, whose input only training has, and no action depends on."""

    def __init__(self, actor: Actor, size: int) -> None:
        self._actor, self._size, self.initial_state = actor, size, actor.initial_state

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        if self._size:
            extras = {**extras, GLOBAL_STATE: np.zeros((len(rows), self._size), np.float32)}
        return self._actor.act(rows, state, explore, extras)


class ActionSampler:
    """Draws flat actions from a network's outputs.

    A row of outputs holds the logits of each discrete part of the action, then the means of the
    continuous part, then its log standard deviations.
    """

    def __init__(self, codec: ActionCodec, rng: np.random.Generator) -> None:
        self._codec, self._rng = codec, rng
        counts = np.array(codec.discrete_sizes, np.int64)
        options = np.arange(counts.max(initial=0))[:, None]
        self._discrete_logits = int(counts.sum())
        self._logit_index = np.cumsum(counts) - counts + np.minimum(options, counts - 1)
        self._padding = options >= counts if len(set(codec.discrete_sizes)) > 1 else None

    def __call__(
        self, logits: np.ndarray, explore: bool, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The actions, their log-probabilities, and the logits with the mask applied."""
        if logits.shape[1:] != (self._codec.logits,):
            raise TrialError(
                f"The model's output has shape {logits.shape}, but the action space "
                f"{self._codec.space} needs {self._codec.logits} numbers a row."
            )
        if np.count_nonzero(np.isfinite(logits)) < logits.size:
            raise TrialError("The model's output holds NaN or infinity. Lower training.lr.")
        logits = masked(logits, allowed)
        if not self._codec.continuous_size:
            return *self._sample_discrete(logits, explore), logits
        actions = np.empty((len(logits), self._codec.width), np.float32)
        logp, count = np.zeros(len(logits), np.float32), len(self._codec.discrete_sizes)
        if count:
            actions[:, :count], logp = self._sample_discrete(logits, explore)
        middle = self._discrete_logits + self._codec.continuous_size
        mean = logits[:, self._discrete_logits : middle]
        log_std = logits[:, middle:].clip(-LOG_STD_LIMIT, LOG_STD_LIMIT)
        noise = self._rng.standard_normal(mean.shape, np.float32) * explore
        actions[:, count:] = mean + np.exp(log_std) * noise
        logp = logp - (0.5 * np.square(noise) + log_std + HALF_LOG_TWO_PI).sum(axis=1)
        return actions, logp, logits

    def _sample_discrete(self, logits: np.ndarray, explore: bool) -> tuple[np.ndarray, np.ndarray]:
        # Options go on the first axis: NumPy is slow to reduce a short last one.
        scores = logits.T.take(self._logit_index, axis=0)
        if self._padding is not None:
            scores[self._padding] = -np.inf
        _, parts, rows = scores.shape
        scores -= np.maximum.reduce(scores)
        cumulative = _accumulated(np.exp(scores))
        total = cumulative[-1]
        if explore:
            draws = np.multiply(self._rng.random((rows, parts)).T, total, order="C")
            picks = np.add.reduce(cumulative <= draws, dtype=np.int64)
        else:
            picks = scores.argmax(axis=0)
        logp = scores.reshape(len(scores), -1)[picks.ravel(), np.arange(picks.size)]
        logp -= np.log(total.ravel())
        return picks.T, logp if parts == 1 else logp.reshape(parts, rows).sum(axis=0)


def _accumulated(values: np.ndarray) -> np.ndarray:
    """Running sums along the first axis. NumPy's own adds one number at a time."""
    if values.size < _MANY_DRAWS * len(values):
        return np.add.accumulate(values)
    for before, each in pairwise(values):
        each += before
    return values
