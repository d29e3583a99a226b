"""How large the built-in network is, worked out without building it."""

import math
from typing import NamedTuple

from harness.config import Model
from harness.envs.layout import PolicySpaces
from harness.models.layers import Layer
from harness.models.spec import NetworkSpec, TowerSpec


class NetworkSize(NamedTuple):
    weights: int
    activations: int
    """How many numbers a gradient step keeps for each row."""


def network_size(spaces: PolicySpaces, model: Model) -> NetworkSize:
    return size_of(NetworkSpec.of(spaces, model))


def size_of(network: NetworkSpec) -> NetworkSize:
    weights = sum(layer.weight_count for layer in network.layers) + network.free_log_stds
    heads = network.policy_head.outputs + network.value_head.outputs
    return NetworkSize(weights, sum(map(_activations, network.towers.values())) + heads)


def multiplications(tower: TowerSpec) -> int:
    """About how many it takes for a row."""
    uses: dict[Layer, int] = {}
    for encoder in tower.conv_encoders:
        uses |= {layer: math.prod(layer.output_sides) for layer in encoder.layers}
    for each in tower.attention:
        uses |= dict.fromkeys((each.from_item, each.deeper, each.score), each.items.max_len)
    return sum(layer.weight_count * uses.get(layer, 1) for layer in tower.layers)


def _activations(tower: TowerSpec) -> int:
    convolutions = (layer for encoder in tower.conv_encoders for layer in encoder.layers)
    count = sum(layer.outputs * math.prod(layer.output_sides) for layer in convolutions)
    for each in tower.attention:
        per_item = each.from_item.outputs + each.deeper.outputs + each.score.outputs
        count += each.from_own.outputs + each.items.max_len * per_item
    count += sum(layer.outputs for each in tower.hidden for layer in each.layers)
    return count + (4 * tower.rnn.outputs if tower.rnn else 0)
