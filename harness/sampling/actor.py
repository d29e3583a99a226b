"""What the collector asks of a network, and how actions are drawn from a network's outputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from harness.errors import TrialError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import masked

Extras = Mapping[str, np.ndarray]
_HALF_LOG_TAU = 0.5 * float(np.log(2 * np.pi))


class ActorOutput(NamedTuple):
    actions: np.ndarray
    logp: np.ndarray
    logits: np.ndarray
    values: np.ndarray
    state: Sequence[np.ndarray]

    def take(self, rows: np.ndarray) -> "ActorOutput":
        actions, logp, logits, values = (column[rows] for column in self[:4])
        return ActorOutput(actions, logp, logits, values, [part[rows] for part in self.state])


class Actor(Protocol):
    @property
    def initial_state(self) -> Sequence[np.ndarray]:
        """One agent's state before its first step; empty for a feed-forward network."""

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        """The logits that it returns have the mask applied."""


class ActionSampler:
    """Draws flat actions. Logits hold each choice's scores, then the means, then log deviations."""

    def __init__(self, codec: ActionCodec, rng: np.random.Generator) -> None:
        self._codec, self._rng = codec, rng
        counts = np.array(codec.discrete_sizes, np.int64)
        options = np.arange(counts.max(initial=0))[:, None]
        self._scores = int(counts.sum())
        self._places = np.cumsum(counts) - counts + np.minimum(options, counts - 1)
        self._padding = options >= counts

    def __call__(
        self, logits: np.ndarray, explore: bool, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The actions, their log-probabilities, and the logits with the mask applied."""
        if logits.shape[1:] != (self._codec.logits,):
            raise TrialError(
                f"The model's output has shape {logits.shape}, but the action space "
                f"{self._codec.space} needs {self._codec.logits} numbers a row."
            )
        if not np.isfinite(logits).all():
            raise TrialError("The model's output holds NaN or infinity. Lower training.lr.")
        logits = masked(logits, allowed)
        actions = np.empty((len(logits), self._codec.width), self._codec.dtype)
        logp, count = np.zeros(len(logits), np.float32), len(self._codec.discrete_sizes)
        if count:
            actions[:, :count], logp = self._choose(logits, explore)
        if self._codec.continuous_size:
            mean, log_std = np.split(logits[:, self._scores :], 2, axis=1)
            noise = self._rng.standard_normal(mean.shape, np.float32) * explore
            actions[:, count:] = mean + np.exp(log_std) * noise
            logp = logp - (0.5 * np.square(noise) + log_std + _HALF_LOG_TAU).sum(axis=1)
        return actions, logp, logits

    def _choose(self, logits: np.ndarray, explore: bool) -> tuple[np.ndarray, np.ndarray]:
        # Options go on the first axis: NumPy is slow to reduce a short last one.
        scores = logits.T[self._places]
        scores[self._padding] = -np.inf
        scores -= scores.max(axis=0)
        cumulative = np.exp(scores).cumsum(axis=0)
        if explore:
            draws = self._rng.random(scores.shape[1:]) * cumulative[-1]
            picks = (cumulative <= draws).sum(axis=0)
        else:
            picks = scores.argmax(axis=0)
        logp = np.take_along_axis(scores, picks[None], axis=0)[0] - np.log(cumulative[-1])
        return picks.T, logp.sum(axis=0)
