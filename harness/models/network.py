"""The built-in network's forward pass, for one policy or for a stack of like ones.

The axes of an input or an output are policies, rows and features. With a recurrent layer, the rows
are each sequence's first step, then each one's second, and so on.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from harness.envs.vector.global_state import GLOBAL_STATE
from harness.envs.vector.timestep import OBS
from harness.models import recurrent
from harness.models.distribution import Distribution
from harness.models.layers import Dense, Layer, LayerNorm
from harness.models.ops import Array, Inputs, Ops
from harness.models.spec import POLICY, VALUE, AttentionSpec, ConvEncoderSpec, NetworkSpec
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.pixels import PIXELS

_ACTIVATIONS: dict[str, Callable[[Ops, Array], Array]] = {
    "tanh": lambda ops, x: ops.tanh(x),
    "relu": lambda ops, x: ops.relu(x),
    "elu": lambda ops, x: ops.elu(x),
    "swish": lambda ops, x: x * ops.sigmoid(x),
    "linear": lambda ops, x: x,
}


class Lengths(NamedTuple):
    """The sizes that a program is built for."""

    time_steps: int = 1
    lists: tuple[int, ...] = ()
    """How many places of each list to read, where the others are known to be empty."""


class _Items(NamedTuple):
    """One list for each row of each policy. The second axis is its places."""

    embeddings: Array
    present: Array


class ForwardPass:
    """It runs each tower at most once, when an output needs it."""

    def __init__(
        self,
        ops: Ops,
        spec: NetworkSpec,
        weights: Mapping[str, Array],
        inputs: Inputs,
        lengths: Lengths = Lengths(),  # noqa: B008
        precision: str = "float32",
    ) -> None:
        """`inputs` has the observations, the `state_keys`, and any pixels, global state or mask.

        `precision` is that of the hidden layers. Recurrent layers and the heads stay in float32.
        """
        self._ops, self._spec, self._inputs, self._lengths = ops, spec, inputs, lengths
        self._weights, self._precision = weights, precision
        self._rows = inputs[OBS]
        if PIXELS in inputs:
            self._rows = spec.spaces.pixel_scaler(self._rows, ops.cast(inputs[PIXELS]), ops.concat)
        self._policies = self._rows.shape[0]
        self._towers: dict[str, Array] = {}
        self._items: dict[AttentionSpec, _Items] = {}
        self._state: dict[str, Array] = {}

    def logits(self) -> Array:
        ops, spec = self._ops, self._spec
        logits = self._dense(spec.policy_head, self._tower(POLICY), "float32")
        if spec.pointers.lists:
            logits = self._point(logits)
        if spec.log_std:
            (log_std,) = self._of(spec.log_std)
            size = spec.log_std.outputs
            logits = ops.pad(logits, 0, size) + ops.pad(log_std, logits.shape[-1], 0)
        if MASK in self._inputs:
            allowed = ops.cast(self._inputs[MASK])
            logits = logits * allowed + (1 - allowed) * MASKED_LOGIT
        return logits

    def values(self) -> Array:
        return self._dense(self._spec.value_head, self._tower(self._spec.value_tower), "float32")

    def distribution(self, logits: Array, *, is_behaviour: bool = False) -> Distribution:
        return Distribution(self._ops, self._spec.spaces.actions, logits)

    def state_after(self) -> dict[str, Array]:
        for name in self._spec.towers if self._spec.state_size else ():
            self._tower(name)
        return {key: self._state[key] for key in self._spec.state_keys}

    def _tower(self, name: str) -> Array:
        if name in self._towers:
            return self._towers[name]
        ops, tower, rows = self._ops, self._spec.towers[name], self._encoded(name)
        for hidden in tower.hidden:
            rows = self._dense(hidden.dense, rows)
            if hidden.norm:
                rows = self._normalized(hidden.norm, ops.cast(rows))
            rows = _ACTIVATIONS[hidden.activation](ops, rows)
        if tower.rnn:
            keys = [f"{name}/{part}" for part in tower.rnn.state_parts]
            arguments = self._of(tower.rnn), ops.cast(rows), [self._inputs[key] for key in keys]
            if (steps := self._lengths.time_steps) == 1:
                rows, state = recurrent.unrolled(ops, tower.rnn, *arguments, steps)
            else:
                rows, state = ops.recurrent(tower.rnn, *arguments, steps)
            self._state.update(zip(keys, state, strict=True))
        self._towers[name] = rows
        return rows

    def _encoded(self, name: str) -> Array:
        """What the dense layers read: see TowerSpec."""
        ops, tower = self._ops, self._spec.towers[name]
        parts = [self._convolved(each) for each in tower.conv_encoders]
        parts += [self._rows[..., span] for span in tower.vector_spans]
        if name == VALUE and self._spec.critic_inputs:
            parts.append(self._inputs[GLOBAL_STATE])
        lengths = self._lengths.lists or [each.items.max_len for each in tower.attention]
        lists = [self._list(*each) for each in zip(tower.attention, lengths, strict=True)]
        for attention, (present, _) in zip(tower.attention, lists, strict=True):
            count = ops.sum(ops.reshape(present, (self._policies, -1, present.shape[1])), -1)
            parts.append(count / attention.items.max_len)
        own = ops.concat([ops.cast(each, self._precision) for each in parts], -1)
        pooled = [
            self._attend(attention, *each, own)
            for attention, each in zip(tower.attention, lists, strict=True)
        ]
        return ops.concat([own, *pooled], -1)

    def _convolved(self, encoder: ConvEncoderSpec) -> Array:
        """A network with convolutions is never stacked."""
        ops, image = self._ops, encoder.image
        pixels = ops.cast(self._rows[..., image.start : image.stop], self._precision)
        if image.channels_first:
            by_channel = ops.reshape(pixels, (-1, image.shape[0], math.prod(image.sides)))
            pixels = ops.transpose(by_channel)
        pixels = ops.reshape(pixels, (-1, *image.sides, encoder.layers[0].inputs))
        for layer in encoder.layers:
            weights = zip(self._of(layer), layer.shapes.values(), strict=True)
            kernel, bias = (ops.reshape(ops.cast(w, self._precision), s) for w, s in weights)
            pixels = _ACTIVATIONS[layer.activation](ops, ops.conv(layer, pixels, kernel, bias))
        return ops.reshape(pixels, (1, -1, encoder.width))

    def _list(self, attention: AttentionSpec, length: int) -> tuple[Array, Array]:
        """Whether each place has an item, and the places. The second axis of both is places."""
        items, width = attention.items, 1 + attention.items.item_size
        places = self._rows[..., items.start : items.start + length * width]
        places = self._ops.reshape(places, (-1, length, width))
        return places[..., :1], places

    def _attend(self, attention: AttentionSpec, present: Array, places: Array, own: Array) -> Array:
        ops, activate = self._ops, _ACTIVATIONS[attention.activation]
        length, size, heads = places.shape[1], attention.deeper.outputs, attention.score.outputs
        (kernel, bias), (scorer, _) = (
            [ops.cast(each, self._precision) for each in self._of(layer)]
            for layer in (attention.from_item, attention.score)
        )
        # A place that has an item begins with a 1, which adds the bias.
        places = ops.reshape(
            ops.cast(places, self._precision), (self._policies, -1, places.shape[2])
        )
        of_items = ops.matmul(places, ops.concat([bias, kernel], 1))
        of_own = self._dense(attention.from_own, own)
        first = ops.reshape(of_items, (-1, length, size)) + ops.reshape(of_own, (-1, 1, size))
        first = activate(ops, ops.reshape(first, (self._policies, -1, size)))
        second = activate(ops, self._dense(attention.deeper, first))
        # The scores leave out their bias, which a softmax would ignore.
        scores = ops.cast(ops.transpose(ops.matmul(second, scorer)))
        by_place = ops.reshape(present, (self._policies, 1, -1))
        scores = ops.reshape(
            scores + (1 - by_place) * MASKED_LOGIT, (self._policies * heads, -1, length)
        )
        shares = ops.reshape(ops.softmax(scores), (self._policies, heads, -1)) * by_place
        shares = ops.reshape(ops.transpose(ops.cast(shares, self._precision)), (-1, length, heads))
        embeddings = ops.reshape(second, (-1, length, size))
        self._items[attention] = _Items(embeddings, ops.reshape(present, (-1, 1, length)))
        pooled = ops.matmul(ops.transpose(shares), embeddings)
        return ops.reshape(pooled, (self._policies, -1, attention.width))

    def _point(self, head: Array) -> Array:
        """The head gives the logits that pick no item, and then a query for each pointer."""
        ops, pointers = self._ops, self._spec.pointers
        lists = self._spec.towers[POLICY].attention
        size, others = lists[0].deeper.outputs, [n for n in pointers.others if n]
        parts = ops.split(head, others + [size] * len(pointers.lists), -1)
        ordinary, queries = list(parts[: len(others)]), parts[len(others) :]
        pointed: dict[int, Array] = {}
        for index in set(pointers.lists):
            numbers = [n for n, each in enumerate(pointers.lists) if each == index]
            embeddings, present = self._items[lists[index]]
            asked = ops.concat([queries[n] for n in numbers], -1)
            asked = ops.reshape(asked, (-1, len(numbers), size))
            logits = ops.matmul(asked, ops.transpose(ops.cast(embeddings))) * present
            longest = lists[index].items.max_len
            logits = ops.pad(logits, 0, longest - present.shape[-1])
            logits = ops.reshape(logits, (self._policies, -1, len(numbers) * longest))
            pointed.update(zip(numbers, ops.split(logits, len(numbers), -1), strict=True))
        in_order = []
        for number, count in enumerate(pointers.others):
            if count:
                in_order.append(ordinary.pop(0))
            if number in pointed:
                in_order.append(pointed[number])
        return ops.concat(in_order, -1)

    def _of(self, layer: Layer) -> list[Array]:
        return [self._weights[key] for key in self._spec.keys[layer]]

    def _dense(self, layer: Dense, rows: Array, precision: str | None = None) -> Array:
        arrays = rows, *self._of(layer)
        return self._ops.matmul(*(self._ops.cast(x, precision or self._precision) for x in arrays))

    def _normalized(self, layer: LayerNorm, rows: Array) -> Array:
        ops, (scale, bias) = self._ops, self._of(layer)
        centred = rows - ops.sum(rows, -1) / layer.outputs
        variance = ops.sum(centred * centred, -1) / layer.outputs
        return centred * (1 / ops.sqrt(variance + layer.epsilon)) * scale + bias


def longest_lists(spec: NetworkSpec, rows: np.ndarray) -> np.ndarray:
    """For each row and each list that is attended to, the place after its last item."""
    lists = [each.items for each in spec.towers[POLICY].attention]
    found = np.empty((len(rows), len(lists)), np.float32)
    for index, items in enumerate(lists):
        present = rows[:, items.start : items.stop : 1 + items.item_size]
        found[:, index] = (present * np.arange(1, items.max_len + 1, dtype=np.float32)).max(axis=1)
    return found


def places_to_read(spec: NetworkSpec, longest: np.ndarray) -> tuple[int, ...]:
    """Enough for those `longest_lists`, rounded up so that few programs are built."""
    places = []
    for attention, each in zip(spec.towers[POLICY].attention, longest.max(axis=0), strict=True):
        length = max(1, int(each))
        step = 1 << max(1, length.bit_length() - 3)
        places.append(min(attention.items.max_len, length + -length % step))
    return tuple(places)
