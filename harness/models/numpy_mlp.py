"""Acts in NumPy, for a built-in network that has only dense layers.

A step has few rows, so a call into a framework would cost several times what the arithmetic does.
"""

from collections.abc import Callable, Sequence

import numpy as np

from harness.models.layers import Weights
from harness.models.spec import POLICY, NetworkSpec
from harness.sampling.actor import ActionSampler, ActorOutput, Extras
from harness.spaces.masks import MASK

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "swish": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
    "linear": lambda x: x,
}


class NumpyMlp:
    """The policy's tower and head. Acting needs no value."""

    def __init__(self, network: NetworkSpec) -> None:
        self._hidden = network.towers[POLICY].hidden

    def set_weights(self, layers: Sequence[Weights], log_std: np.ndarray | None) -> None:
        """`layers` has the weights of each dense layer and layer norm, in order."""
        self._layers, self._log_std = layers, log_std

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        layers = iter(self._layers)
        for hidden in self._hidden:
            rows = _dense(rows, *next(layers))
            if hidden.norm:
                scale, bias = next(layers)
                rows -= rows.mean(axis=1, keepdims=True)
                variance = np.square(rows).mean(axis=1, keepdims=True)
                rows = rows / np.sqrt(variance + hidden.norm.epsilon) * scale + bias
            rows = _ACTIVATIONS[hidden.activation](rows)
        rows = _dense(rows, *next(layers))
        if self._log_std is None:
            return rows
        return np.hstack([rows, np.tile(self._log_std, (len(rows), 1))])


def _dense(rows: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    outputs: np.ndarray = rows @ kernel
    outputs += bias
    return outputs


class NumpyMlpActor:
    initial_state: Sequence[np.ndarray] = ()

    def __init__(self, mlp: NumpyMlp, sampler: ActionSampler) -> None:
        self._mlp, self._sample = mlp, sampler

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        return ActorOutput(*self._sample(self._mlp(rows), explore, extras.get(MASK)))
