"""Converts the built-in network's weights from each framework's own layout, as before format 6.

This is the part of runs/migrate.py that needs to know the network. A stored layout is known by its
keys, as `init_from` copies weights into newer files.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.models.layers import Conv, Gru, Layer, Lstm
from harness.models.spec import POLICY, NetworkSpec, TowerSpec
from harness.runs.checkpoint import Arrays

_FIRST_OF_KERAS, _HEAD_OF_PYTORCH = "0000", "policy_head.weight"


def converted(spec: NetworkSpec | None, parts: dict[str, Arrays]) -> dict[str, Arrays]:
    """One policy's parts of a checkpoint. A custom model has no `spec`, and keeps its own layout.

    Raises ValueError, KeyError or IndexError if they are another network's.
    """
    if spec is None or not parts["weights"].keys() & {_FIRST_OF_KERAS, _HEAD_OF_PYTORCH}:
        return parts
    is_keras = _FIRST_OF_KERAS in parts["weights"]
    convert, found = _from_keras if is_keras else _from_pytorch, dict(parts)
    for part, arrays in parts.items():
        if part == "target" or part.endswith("weights"):
            keys = sorted(arrays) if is_keras else list(arrays)
            found[part] = convert(spec, [arrays[key] for key in keys], is_moment=False)
    if optimizer := parts.get("optimizer"):
        found["optimizer"] = {"steps": optimizer["steps"]}
        for kind in ("means", "squares"):
            stored = [optimizer[f"{kind}/{index}"] for index in range(len(parts["weights"]))]
            moments = convert(spec, stored, is_moment=True).values()
            found["optimizer"] |= {f"{kind}/{index}": each for index, each in enumerate(moments)}
    return found


def _from_keras(spec: NetworkSpec, stored: Sequence[np.ndarray], *, is_moment: bool) -> Arrays:
    """Keras had today's layouts, and listed the convolutions by their distance from the output."""

    def order(tower: TowerSpec) -> list[Layer]:
        depth: dict[Layer, int]
        depth = {c: n - len(e.layers) for e in tower.conv_encoders for n, c in enumerate(e.layers)}
        return sorted(tower.layers.values(), key=lambda layer: depth.get(layer, 0))

    layers = [layer for tower in spec.towers.values() for layer in order(tower)]
    layers += [layer for layer in spec.keys if layer not in layers]
    keys = [key for layer in layers for key in spec.keys[layer]]
    _check_count(stored, len(keys))
    arrays = dict(zip(keys, stored, strict=True))
    return {key: arrays[key] for key in spec.shapes}


def _from_pytorch(spec: NetworkSpec, stored: Sequence[np.ndarray], *, is_moment: bool) -> Arrays:
    """PyTorch listed the log deviations first, and the layers as today."""
    counts = {each: 4 if isinstance(each, Lstm | Gru) else len(each.shapes) for each in spec.keys}
    _check_count(stored, sum(counts.values()))
    rest, arrays = iter(stored), Arrays()
    for layer in sorted(spec.keys, key=lambda layer: layer is not spec.log_std):
        own = [next(rest).T for _ in range(counts[layer])]
        if isinstance(layer, Conv):
            own[0] = own[0].transpose(1, 0, 2, 3)
        elif isinstance(layer, Lstm):  # It added two biases, which had the same gradient.
            own[2:] = [own[2] if is_moment else own[2] + own[3]]
        elif isinstance(layer, Gru):  # It had the reset gate before the update gate.
            gates = np.arange(3 * layer.outputs).reshape(3, -1)[[1, 0, 2]].ravel()
            own = [each[..., gates] for each in (*own[:2], np.stack(own[2:]))]
        arrays.update(zip(spec.keys[layer], own, strict=True))
    for tower, layer in _readers_of_images(spec):
        kernel, order = arrays[spec.keys[layer][0]], _channels_last(tower)
        arrays[spec.keys[layer][0]] = np.concatenate([kernel[order], kernel[len(order) :]])
    return {key: np.ascontiguousarray(arrays[key]) for key in spec.shapes}


def _check_count(stored: Sequence[np.ndarray], expected: int) -> None:
    if len(stored) != expected:
        raise ValueError(f"it has {len(stored)} arrays, not {expected}")


def _readers_of_images(spec: NetworkSpec) -> Iterator[tuple[TowerSpec, Layer]]:
    """The layers whose inputs begin with the convolutions' features."""
    for name, tower in spec.towers.items() if spec.towers[POLICY].conv_encoders else ():
        heads = [spec.policy_head] if name == POLICY else []
        heads += [spec.value_head] if name == spec.value_tower else []
        first = [tower.hidden[0].dense] if tower.hidden else [tower.rnn] if tower.rnn else heads
        yield from ((tower, each) for each in (*first, *(a.from_own for a in tower.attention)))


def _channels_last(tower: TowerSpec) -> np.ndarray:
    """For each of today's image features, its place among PyTorch's, which went by channel."""
    order, start = [], 0
    for encoder in tower.conv_encoders:
        places = start + np.arange(encoder.width).reshape(encoder.layers[-1].outputs, -1)
        order.append(places.T.ravel())
        start += encoder.width
    return np.concatenate(order)
