"""A stacked network's weights as one vector, and as the arrays of a framework's checkpoint.

The vector is those arrays end to end, each laid out as the framework has it, in the order of its
optimiser's state. So a checkpoint is the same whether or not its policy was stacked.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from harness.config.settings import Framework
from harness.models.layers import Dense, Gru, Layer, LayerNorm, Lstm, Weights, as_in_pytorch
from harness.models.ops import Array, Ops
from harness.models.spec import NetworkSpec
from harness.runs.checkpoint import Arrays

_RECURRENT = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


class _Parameter(NamedTuple):
    key: str
    shape: tuple[int, ...]
    layer: Layer | None
    """None for the free log standard deviations."""


class Parameters:
    def __init__(self, spec: NetworkSpec, framework: Framework) -> None:
        self.spec, self.framework = spec, framework
        self._all = list((_pytorch if framework == "torch" else _keras)(spec))
        self._sizes = [math.prod(each.shape) for each in self._all]
        self._stops = np.cumsum(self._sizes).tolist()
        self.size: int = self._stops[-1]
        self.matrix_shapes = [(1, *each.shape)[-2:] for each in self._all]
        """A bias is a matrix of one row."""

    def split(self, ops: Ops, weights: Array) -> list[Array]:
        """From a vector for each policy to arrays of the `matrix_shapes` for each."""
        parts = zip(ops.split(weights, self._sizes, 1), self.matrix_shapes, strict=True)
        return [ops.reshape(part, (-1, *shape)) for part, shape in parts]

    def by_layer(self, parts: Sequence[Array]) -> dict[Layer | None, list[Array]]:
        found = defaultdict(list)
        for each, part in zip(self._all, parts, strict=True):
            found[each.layer].append(part)
        return found

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        drawn: dict[Layer | None, Weights] = {None: (np.zeros(self.spec.free_log_stds),)}
        for layer, weights in self.spec.initial_weights(rng).items():
            drawn[layer] = as_in_pytorch(layer, weights) if self.framework == "torch" else weights
        layers = dict.fromkeys(each.layer for each in self._all)
        arrays = [array.ravel() for layer in layers for array in drawn[layer]]
        return np.concatenate(arrays, dtype=np.float32)

    def to_arrays(self, vector: np.ndarray) -> Arrays:
        own, spans = vector.copy(), zip(self._all, self._sizes, self._stops, strict=True)
        return {each.key: own[stop - size : stop].reshape(each.shape) for each, size, stop in spans}

    def to_vector(self, arrays: Arrays) -> np.ndarray:
        return np.concatenate([each.ravel() for each in self.in_order(arrays)], dtype=np.float32)

    def in_order(self, arrays: Arrays) -> list[np.ndarray]:
        """Raises ValueError if the arrays are another network's."""
        if unknown := arrays.keys() ^ {each.key for each in self._all}:
            key = min(unknown)
            raise ValueError(f"it has {key} to spare" if key in arrays else f"it lacks {key}")
        for key, shape, _ in self._all:
            if arrays[key].shape != shape:
                raise ValueError(f"{key} has shape {arrays[key].shape}, not {shape}")
        return [arrays[each.key] for each in self._all]

    def target_to_arrays(self, vector: np.ndarray) -> Arrays:
        prefix = "0." if self.framework == "torch" else ""
        return {prefix + key: array for key, array in self.to_arrays(vector).items()}

    def target_to_vector(self, arrays: Arrays) -> np.ndarray:
        return self.to_vector({key.removeprefix("0."): array for key, array in arrays.items()})

    def adam_to_arrays(self, steps: int, means: np.ndarray, squares: np.ndarray) -> Arrays:
        moments = [list(self.to_arrays(each).values()) for each in (means, squares)]
        if self.framework != "torch":
            arrays = [np.array(steps, np.int64), *moments[0], *moments[1]]
            return {_position(index): array for index, array in enumerate(arrays)}
        return {
            f"{index}.{part}": array
            for index, pair in enumerate(zip(*moments, strict=True))
            for part, array in zip(
                ("step", "exp_avg", "exp_avg_sq"), (np.array(steps, np.float32), *pair), strict=True
            )
        }

    def adam_from_arrays(self, arrays: Arrays) -> tuple[int, np.ndarray, np.ndarray]:
        count = len(self._all)
        if self.framework == "torch":
            steps = arrays["0.step"]
            keys = [[f"{n}.{part}" for n in range(count)] for part in ("exp_avg", "exp_avg_sq")]
        else:
            steps = arrays[_position(0)]
            keys = [[_position(first + n) for n in range(count)] for first in (1, 1 + count)]
        means, squares = (
            self.to_vector({p.key: arrays[key] for p, key in zip(self._all, each, strict=True)})
            for each in keys
        )
        return int(steps), means, squares


def _position(index: int) -> str:
    return f"{index:04d}"


def _keras_shapes(layer: Layer) -> list[tuple[int, ...]]:
    if isinstance(layer, LayerNorm):
        return [(layer.outputs,)] * 2
    if isinstance(layer, Dense):
        return [(layer.inputs, layer.outputs), (layer.outputs,)]
    gates = (4 if isinstance(layer, Lstm) else 3) * layer.outputs
    bias = (gates,) if isinstance(layer, Lstm) else (2, gates)
    return [(layer.inputs, gates), (layer.outputs, gates), bias]


def _keras(spec: NetworkSpec) -> Iterator[_Parameter]:
    found: list[tuple[tuple[int, ...], Layer | None]]
    found = [(shape, layer) for layer in spec.layers for shape in _keras_shapes(layer)]
    found += [((spec.free_log_stds,), None)] * bool(spec.free_log_stds)
    return (_Parameter(_position(index), *each) for index, each in enumerate(found))


def _pytorch(spec: NetworkSpec) -> Iterator[_Parameter]:
    if spec.free_log_stds:
        yield _Parameter("log_std", (spec.free_log_stds,), None)
    modules: dict[str, Layer] = {}
    for name, tower in spec.towers.items():
        # Each activation has a number too.
        body = [layer for hidden in tower.hidden for layer in (*hidden.layers, None)]
        modules |= {f"towers.{name}.body.{n}": layer for n, layer in enumerate(body) if layer}
        if tower.rnn:
            modules[f"towers.{name}.{'gru' if isinstance(tower.rnn, Gru) else 'lstm'}"] = tower.rnn
    modules |= {"policy_head": spec.policy_head, "value_head": spec.value_head}
    for name, layer in modules.items():
        *kernels, bias = _keras_shapes(layer)
        keys = _RECURRENT if isinstance(layer, Lstm | Gru) else ("weight", "bias")
        shapes = [shape[::-1] for shape in kernels] + [bias[-1:]] * (len(keys) - len(kernels))
        for key, shape in zip(keys, shapes, strict=True):
            yield _Parameter(f"{name}.{key}", shape, layer)
