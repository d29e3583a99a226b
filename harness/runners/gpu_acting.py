"""Acts on the GPU, once its first forward pass there has given the CPU's result."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.errors import FastPathError
from harness.models.actor import ActingModel, Actor, ActorOutput, Extras
from harness.runs.checkpoint import Arrays
from harness.spaces.masks import MASK

TOLERANCE = 0.02
"""As a share of the plain result. A GPU may multiply with 10 bits of mantissa."""


def is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    limit = TOLERANCE * np.linalg.norm(expected) + 1e-6
    return found.shape == expected.shape and bool(np.linalg.norm(found - expected) <= limit)


class ModelOnGpu:
    def __init__(
        self, plain: ActingModel, build: Callable[[], ActingModel], report: Callable[[str], None]
    ) -> None:
        """`report` is told why, if it goes back to the CPU."""
        self.plain, self._build, self._report = plain, build, report
        self._weights: Arrays = {}
        self._on_gpu: ActingModel | None = None
        self._is_proven: bool | None = None

    @property
    def on_gpu(self) -> ActingModel:
        """It is built on first use, as a worker beside remote runners may never act."""
        if self._on_gpu is None:
            self._on_gpu = self._build()
            self._on_gpu.set_weights(self._weights)
        return self._on_gpu

    def set_weights(self, weights: Arrays) -> None:
        self._weights = weights
        if not self._is_proven:
            self.plain.set_weights(weights)
        if self._on_gpu:
            self._on_gpu.set_weights(weights)

    def make_actor(self, rng: np.random.Generator) -> Actor:
        return _Actor(self, rng)

    def proven(self, rows: np.ndarray, state: Sequence[np.ndarray], extras: Extras) -> ActingModel:
        """The model to act with."""
        if self._is_proven is None:
            unmasked = {key: values for key, values in extras.items() if key != MASK}

            def outputs(model: ActingModel) -> list[np.ndarray]:
                output = model.make_actor(np.random.default_rng(0)).act(
                    rows, state, False, unmasked
                )
                return [output.logits, *output.state]

            expected = outputs(self.plain)
            try:
                if not all(map(is_close, outputs(self.on_gpu), expected)):
                    raise FastPathError("its outputs differ from the CPU's")
            except Exception as error:  # The frameworks have no common base for a GPU's errors.
                self._report(str(FastPathError.of(error)))
                self._on_gpu = None
            self._is_proven = self._on_gpu is not None
        return self._on_gpu or self.plain


class _Actor:
    def __init__(self, model: ModelOnGpu, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        self.initial_state = model.plain.make_actor(rng).initial_state
        self._actor: Actor | None = None

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        self._actor = self._actor or self._model.proven(rows, state, extras).make_actor(self._rng)
        return self._actor.act(rows, state, explore, extras)
