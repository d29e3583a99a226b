"""Acts with a built-in network of dense layers alone, in NumPy.

A step has few rows, so a call into a framework costs several times what the arithmetic does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.envs.vector.global_state import VIEW
from harness.models.spec import InputSplit
from harness.sampling.actor import ActionSampler, ActorOutput, Extras
from harness.spaces.masks import MASK

Layer = tuple[np.ndarray, np.ndarray]
"""A kernel, inputs by outputs, and a bias."""

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "swish": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
    "linear": lambda x: x,
}


class DenseWeights(NamedTuple):
    towers: list[list[Layer]]
    """The policy's layers, then the value's unless they are shared."""
    policy_head: Layer
    value_head: Layer
    log_std: np.ndarray | None


def is_dense(model: Model, layout: PolicySpaces) -> bool:
    is_plain = InputSplit.of(layout, model, for_value=False).is_plain
    return is_plain and not (model.custom or model.use_lstm)


class NumpyMlpActor:
    initial_state: Sequence[np.ndarray] = ()
    weights: DenseWeights

    def __init__(self, model: Model, layout: PolicySpaces, rng: np.random.Generator) -> None:
        self._activate = _ACTIVATIONS[model.fcnet_activation]
        self._choose = ActionSampler(layout.actions, rng)

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        towers, policy_head, value_head, log_std = self.weights
        features: list[np.ndarray] = []
        for tower in towers:
            hidden = np.hstack([rows, extras[VIEW]]) if features and VIEW in extras else rows
            for layer in tower:
                hidden = self._activate(_through(layer, hidden))
            features.append(hidden)
        logits = _through(policy_head, features[0])
        if log_std is not None:
            logits = np.hstack([logits, np.tile(log_std, (len(rows), 1))])
        values = _through(value_head, features[-1])[:, 0]
        return ActorOutput(*self._choose(logits, explore, extras.get(MASK)), values, ())


def _through(layer: Layer, rows: np.ndarray) -> np.ndarray:
    result = rows @ layer[0]
    result += layer[1]
    return result
