"""How large the built-in network is, worked out without building it."""

import math
from typing import NamedTuple

from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.models import spec as architecture


class NetworkSize(NamedTuple):
    weights: int
    activations: int
    """The numbers that a gradient step keeps for each row."""


def network_size(layout: PolicySpaces, model: Model) -> NetworkSize:
    layers: list[tuple[int, int]] = []
    widths = [
        _add_tower(layers, architecture.InputSplit.of(layout, model, for_value=for_value), model)
        for for_value in ([False] if model.vf_share_layers else [False, True])
    ]
    pointers = architecture.PointerHeadSpec.of(layout, model)
    layers.append(_dense(widths[0], pointers.plain + len(pointers.lists) * model.attention_size))
    layers += [_dense(widths[-1], 1), (layout.actions.continuous_size * model.free_log_std, 0)]
    return NetworkSize(*map(sum, zip(*layers, strict=True)))


def _dense(inputs: int, outputs: int, places: int = 1) -> tuple[int, int]:
    return (inputs + 1) * outputs, outputs * places


def _add_tower(layers: list[tuple[int, int]], inputs: architecture.InputSplit, model: Model) -> int:
    """Append each layer's weights and activations, and return the last one's width."""
    width = sum(span.stop - span.start for span in inputs.spans) + len(inputs.lists)
    for image in inputs.images:
        channels, sides = image.shape[0 if image.channels_first else 2], tuple(image.sides)
        for layer in architecture.convolutions(model, image):
            sides = tuple(map(layer.side_after, sides))
            layers.append(_dense(channels * layer.kernel**2, layer.channels, math.prod(sides)))
            channels = layer.channels
        width += channels * math.prod(sides)
    size, heads = model.attention_size, architecture.ATTENTION_HEADS
    for items in inputs.lists:
        shapes = (items.item_size, size), (size, size), (size, heads)
        layers += [_dense(width, size), *(_dense(*shape, items.max_len) for shape in shapes)]
    width += len(inputs.lists) * heads * size
    for hidden in model.fcnet_hiddens:
        layers.append(_dense(width, hidden))
        width = hidden
    if model.use_lstm:
        layers.append(_dense(width + model.lstm_cell_size, 4 * model.lstm_cell_size))
        width = model.lstm_cell_size
    return width
