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
        layers = (*network.towers[POLICY].dense, network.policy_head)
        self._activations = [_ACTIVATIONS[layer.activation] for layer in layers]

    def set_weights(self, layers: Sequence[Weights], log_std: np.ndarray | None) -> None:
        self._layers, self._log_std = layers, log_std

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        for (kernel, bias), activate in zip(self._layers, self._activations, strict=True):
            rows = rows @ kernel
            rows += bias
            rows = activate(rows)
        if self._log_std is None:
            return rows
        return np.hstack([rows, np.tile(self._log_std, (len(rows), 1))])


class NumpyMlpActor:
    initial_state: Sequence[np.ndarray] = ()

    def __init__(self, mlp: NumpyMlp, sampler: ActionSampler) -> None:
        self._mlp, self._sample = mlp, sampler

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        return ActorOutput(*self._sample(self._mlp(rows), explore, extras.get(MASK)))
