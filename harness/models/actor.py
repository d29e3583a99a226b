"""What sampling asks of a network, and how actions are drawn from a network's outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
            actions[:, :count], logp = self._sample_discrete(logits, explore)
        if self._codec.continuous_size:
            mean, log_std = np.split(logits[:, self._discrete_logits :], 2, axis=1)
            log_std = log_std.clip(-LOG_STD_LIMIT, LOG_STD_LIMIT)
            noise = self._rng.standard_normal(mean.shape, np.float32) * explore
            actions[:, count:] = mean + np.exp(log_std) * noise
            logp = logp - (0.5 * np.square(noise) + log_std + HALF_LOG_TWO_PI).sum(axis=1)
        return actions, logp, logits

    def _sample_discrete(self, logits: np.ndarray, explore: bool) -> tuple[np.ndarray, np.ndarray]:
        # Options go on the first axis: NumPy is slow to reduce a short last one.
        scores = logits.T[self._logit_index]
        scores[self._padding] = -np.inf
        scores -= scores.max(axis=0)
        cumulative = np.exp(scores).cumsum(axis=0)
        if explore:
            draws = self._rng.random(scores.shape[:0:-1]).T * cumulative[-1]
            picks = (cumulative <= draws).sum(axis=0)
        else:
            picks = scores.argmax(axis=0)
        chosen = scores.take(picks * picks.size + np.arange(picks.size).reshape(picks.shape))
        logp = chosen - np.log(cumulative[-1])
        return picks.T, logp.sum(axis=0)
