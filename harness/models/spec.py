"""The built-in network as data. The TensorFlow, PyTorch and stacked ones are built from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.config import Model
from harness.envs.layout import PolicySpaces
from harness.models.layers import HIDDEN_GAIN, Conv, Dense, Gru, Layer, LayerNorm, Lstm, Weights
from harness.spaces.encoders import Image, RepeatedSpan
from harness.spaces.masks import MASK

HEAD_GAIN = 0.01
ATTENTION_HEADS = 4
POLICY, VALUE = "policy", "value"
"""The names of the towers. PyTorch's checkpoints have them in their keys."""


@dataclass(frozen=True)
class ConvEncoderSpec:
    image: Image
    layers: tuple[Conv, ...]

    @classmethod
    def of(cls, image: Image, model: Model) -> "ConvEncoderSpec":
        channels, sides = image.shape[0 if image.channels_first else 2], tuple(image.sides)
        layers, options = [], (model.conv_activation, model.init == "orthogonal")
        for filters, kernel, stride in model.conv_filters or _default_filters(max(sides)):
            layers.append(Conv(channels, sides, filters, kernel, stride, *options))
            channels, sides = filters, layers[-1].output_sides
        return cls(image, tuple(layers))

    @property
    def width(self) -> int:
        return self.layers[-1].outputs * math.prod(self.layers[-1].output_sides)


def _default_filters(side: int) -> Iterator[tuple[int, int, int]]:
    """Enough layers to bring the longer side down to 8 pixels or fewer."""
    filters, kernel, stride = (16, 7, 4) if side >= 64 else (16, 3, 2)
    yield filters, kernel, stride
    while (side := math.ceil(side / stride)) > 8:
        filters, kernel, stride = min(64, 2 * filters), 3, 2
        yield filters, kernel, stride


@dataclass(frozen=True)
class AttentionSpec:
    """Pools a Repeated list as a set.

    Two layers embed each item together with the rest of the observation. Each attention head is a
    mean of the embeddings, weighted by a softmax of learned scores over the items that are present.
    """

    items: RepeatedSpan
    from_item: Dense
    from_own: Dense
    """The first layer is the sum of these two: of the item, and of the rest of the observation."""
    deeper: Dense
    """The second layer."""
    score: Dense
    activation: str

    @classmethod
    def of(cls, items: RepeatedSpan, own_width: int, model: Model) -> "AttentionSpec":
        size, dense = model.attention_size, partial(Dense, is_orthogonal=model.init == "orthogonal")
        embedding = dense(items.item_size, size), dense(own_width, size), dense(size, size)
        return cls(items, *embedding, dense(size, ATTENTION_HEADS), model.fcnet_activation)

    @property
    def layers(self) -> tuple[Dense, ...]:
        return self.from_item, self.from_own, self.deeper, self.score

    @property
    def width(self) -> int:
        return self.score.outputs * self.deeper.outputs


@dataclass(frozen=True)
class HiddenSpec:
    """A dense layer, perhaps a layer norm, and then the activation."""

    dense: Dense
    norm: LayerNorm | None
    activation: str

    @classmethod
    def of(cls, inputs: int, outputs: int, model: Model) -> "HiddenSpec":
        is_orthogonal = model.init == "orthogonal"
        dense = Dense(inputs, outputs, HIDDEN_GAIN if is_orthogonal else 1.0, is_orthogonal)
        return cls(dense, LayerNorm(outputs) if model.layer_norm else None, model.fcnet_activation)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return (self.dense, self.norm) if self.norm else (self.dense,)


@dataclass(frozen=True)
class TowerSpec:
    """The layers between a row of inputs and a head.

    The dense layers read, side by side: each image's features, the row's other numbers, how full
    each list is, and each list's pooled items.
    """

    input_size: int
    conv_encoders: tuple[ConvEncoderSpec, ...]
    vector_spans: tuple[slice, ...]
    """The parts of the row that no convolution or attention reads."""
    attention: tuple[AttentionSpec, ...]
    hidden: tuple[HiddenSpec, ...]
    rnn: Lstm | Gru | None
    width: int

    @classmethod
    def of(
        cls,
        size: int,
        images: tuple[Image, ...],
        lists: tuple[RepeatedSpan, ...],
        unread_spans: list[slice],
        model: Model,
    ) -> "TowerSpec":
        parts: list[Image | RepeatedSpan | slice] = [*images, *lists, *unread_spans]
        taken = sorted((part.start, part.stop) for part in parts)
        edges = [0, *(edge for span in taken for edge in span), size]
        spans = tuple(slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)
        encoders = tuple(ConvEncoderSpec.of(image, model) for image in images)
        width = sum(e.width for e in encoders) + sum(s.stop - s.start for s in spans) + len(lists)
        attention = tuple(AttentionSpec.of(items, width, model) for items in lists)
        width += sum(each.width for each in attention)
        hidden = []
        for outputs in model.fcnet_hiddens:
            hidden.append(HiddenSpec.of(width, outputs, model))
            width = outputs
        rnn = None
        if model.rnn:
            rnn = (Gru if model.rnn == "gru" else Lstm)(width, model.lstm_cell_size)
            width = rnn.outputs
        return cls(size, encoders, spans, attention, tuple(hidden), rnn, width)

    @property
    def has_encoders(self) -> bool:
        return bool(self.conv_encoders or self.attention)

    @property
    def layers(self) -> list[Layer]:
        parts: list[ConvEncoderSpec | AttentionSpec | HiddenSpec]
        parts = [*self.conv_encoders, *self.attention, *self.hidden]
        layers: list[Layer] = [layer for each in parts for layer in each.layers]
        return [*layers, *([self.rnn] if self.rnn else [])]


@dataclass(frozen=True)
class PointerHeadSpec:
    """The discrete actions that pick an item of a list.

    An item's logit is the dot product of its embedding and a query from the policy head, so
    reordering the list reorders the logits.
    """

    lists: tuple[int, ...]
    """For each action that picks an item, the index of its list."""
    ordinary: int
    """How many outputs the policy head gives directly. The queries follow them."""
    order: tuple[int, ...]
    """For each output, its index among the ordinary ones followed by each pointer's logits."""

    @classmethod
    def of(cls, spaces: PolicySpaces, model: Model) -> "PointerHeadSpec":
        actions, first = spaces.actions, model.neighbour_action
        can_point = model.attends and first != "none"
        lists = spaces.observations.lists if can_point else ()
        pointed_lists: list[int] = []
        pointed_logits: list[int] = []
        for start, options in zip(actions.offsets.tolist(), actions.discrete_sizes, strict=True):
            for index, items in enumerate(lists):
                other_options = options - items.max_len
                if isinstance(first, str):  # One more option than items: the first picks nobody.
                    fits, begin = other_options in (0, 1), start + other_options
                else:
                    fits, begin = other_options >= first, start + first
                if fits:
                    pointed_lists.append(index)
                    pointed_logits += range(begin, begin + items.max_len)
                    break
        count = actions.logits - actions.continuous_size * model.free_log_std
        ordinary = sorted(set(range(count)) - set(pointed_logits))
        order = np.argsort(ordinary + pointed_logits).tolist()
        return cls(tuple(pointed_lists), len(ordinary), tuple(order))


@dataclass(frozen=True)
class NetworkSpec:
    towers: dict[str, TowerSpec]
    """The policy's, and the value's unless it shares the policy's."""
    pointers: PointerHeadSpec
    policy_head: Dense
    value_head: Dense
    free_log_stds: int
    """How many log standard deviations are learned as biases. They start at 0."""
    critic_inputs: int
    """The size of a central critic's global state, which ends the value tower's row."""

    @classmethod
    def of(cls, spaces: PolicySpaces, model: Model, row_size: int | None = None) -> "NetworkSpec":
        """A `row_size` other than the spaces' comes from a connector, and is read as a vector."""
        codec, size = spaces.observations, row_size or spaces.size
        if size != spaces.size:
            model = model.model_copy(update={"encoder": "flat"})
        images = codec.images if size == spaces.size else ()
        lists = codec.lists if model.attends else ()
        # A mask follows the order of the list, which must have no effect on the value.
        mask = codec.span_of(MASK) if lists and spaces.masked else None
        sizes = {POLICY: size} | (
            {} if model.vf_share_layers else {VALUE: size + spaces.critic_inputs}
        )
        towers = {
            name: TowerSpec.of(each, images, lists, [mask] if mask else [], model)
            for name, each in sizes.items()
        }
        pointers = PointerHeadSpec.of(spaces, model)
        outputs = pointers.ordinary + len(pointers.lists) * model.attention_size
        is_orthogonal = model.init == "orthogonal"
        value_gain = 1.0 if is_orthogonal else HEAD_GAIN
        return cls(
            towers,
            pointers,
            Dense(towers[POLICY].width, outputs, HEAD_GAIN, is_orthogonal),
            Dense(towers.get(VALUE, towers[POLICY]).width, 1, value_gain, is_orthogonal),
            spaces.actions.continuous_size * model.free_log_std,
            spaces.critic_inputs,
        )

    @property
    def value_tower(self) -> str:
        return VALUE if VALUE in self.towers else POLICY

    @property
    def state_size(self) -> int:
        """The width of each tower's recurrent layer, or 0."""
        rnn = self.towers[POLICY].rnn
        return rnn.outputs if rnn else 0

    @property
    def state_names(self) -> tuple[str, ...]:
        """The parts of each tower's recurrent state."""
        rnn = self.towers[POLICY].rnn
        return ("h", "c") if isinstance(rnn, Lstm) else ("h",) if rnn else ()

    @property
    def is_stackable(self) -> bool:
        """Whether it has no convolutions and no attention."""
        return not self.towers[POLICY].has_encoders

    @property
    def layers(self) -> list[Layer]:
        in_towers = [layer for tower in self.towers.values() for layer in tower.layers]
        return [*in_towers, self.policy_head, self.value_head]

    def initial_weights(self, rng: np.random.Generator) -> dict[Layer, Weights]:
        return {layer: layer.initial_weights(rng) for layer in self.layers}
