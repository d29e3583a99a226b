"""The built-in network as data: its layers, and the names and shapes of their weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from harness.config import Model
from harness.envs.layout import PolicySpaces
from harness.models.layers import (
    HIDDEN_GAIN,
    Conv,
    Dense,
    Gru,
    Layer,
    LayerNorm,
    LogStd,
    Lstm,
    Shapes,
)
from harness.runs.checkpoint import Arrays
from harness.spaces.encoders import Image, RepeatedSpan
from harness.spaces.masks import MASK

HEAD_GAIN = 0.01
ATTENTION_HEADS = 4
POLICY, VALUE = "policy", "value"
"""The names of the towers."""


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


@dataclass(frozen=True, eq=False)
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


@dataclass(frozen=True)
class TowerSpec:
    """The layers between a row of inputs and a head.

    The dense layers read, side by side: each image's features, the row's other numbers, a central
    critic's global state, how full each list is, and each list's pooled items.
    """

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
        global_state: int,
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
        width = sum(e.width for e in encoders) + sum(s.stop - s.start for s in spans)
        width += global_state + len(lists)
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
        return cls(encoders, spans, attention, tuple(hidden), rnn, width)

    @property
    def layers(self) -> dict[str, Layer]:
        """Checkpoints store their weights under these names."""
        found: dict[str, Layer | None] = {}
        for number, encoder in enumerate(self.conv_encoders):
            found |= {f"image_{number}/conv_{n}": each for n, each in enumerate(encoder.layers)}
        for number, attention in enumerate(self.attention):
            for name in ("from_item", "from_own", "deeper", "score"):
                found[f"list_{number}/{name}"] = getattr(attention, name)
        for number, hidden in enumerate(self.hidden):
            found |= {f"dense_{number}": hidden.dense, f"norm_{number}": hidden.norm}
        return {name: layer for name, layer in (found | {"rnn": self.rnn}).items() if layer}

    @property
    def uses(self) -> dict[Layer, int]:
        """How many times each layer is applied to a row."""
        uses = dict.fromkeys(self.layers.values(), 1)
        for encoder in self.conv_encoders:
            uses |= {layer: math.prod(layer.output_sides) for layer in encoder.layers}
        for each in self.attention:
            uses |= dict.fromkeys((each.from_item, each.deeper, each.score), each.items.max_len)
        return uses

    @property
    def multiplications(self) -> int:
        """About how many it takes for a row."""
        return sum(n * sum(map(math.prod, each.shapes.values())) for each, n in self.uses.items())


@dataclass(frozen=True)
class PointerHeadSpec:
    """The discrete actions that pick an item of a list.

    An item's logit is the dot product of its embedding and a query from the policy head, so
    reordering the list reorders the logits.
    """

    lists: tuple[int, ...]
    """For each action that picks an item, the index of its list."""
    others: tuple[int, ...]
    """How many other logits come before each of those actions' items, and after the last."""

    @classmethod
    def of(cls, spaces: PolicySpaces, model: Model) -> "PointerHeadSpec":
        actions, first = spaces.actions, model.neighbour_action
        can_point = model.attends and first != "none"
        lists = spaces.observations.lists if can_point else ()
        pointed, others, end = [], [], 0
        for start, options in zip(actions.offsets.tolist(), actions.discrete_sizes, strict=True):
            for index, items in enumerate(lists):
                other_options = options - items.max_len
                if isinstance(first, str):  # One more option than items: the first picks nobody.
                    fits, begin = other_options in (0, 1), start + other_options
                else:
                    fits, begin = other_options >= first, start + first
                if fits:
                    pointed.append(index)
                    others.append(begin - end)
                    end = begin + items.max_len
                    break
        count = actions.logits - actions.continuous_size * model.free_log_std
        return cls(tuple(pointed), (*others, count - end))


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    spaces: PolicySpaces
    towers: dict[str, TowerSpec]
    """The policy's, and the value's unless it shares the policy's."""
    pointers: PointerHeadSpec
    policy_head: Dense
    value_head: Dense
    log_std: LogStd | None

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
        states = {POLICY: 0} if model.vf_share_layers else {POLICY: 0, VALUE: spaces.critic_inputs}
        towers = {
            name: TowerSpec.of(size, global_state, images, lists, [mask] if mask else [], model)
            for name, global_state in states.items()
        }
        pointers = PointerHeadSpec.of(spaces, model)
        outputs = sum(pointers.others) + len(pointers.lists) * model.attention_size
        is_orthogonal = model.init == "orthogonal"
        value_gain = 1.0 if is_orthogonal else HEAD_GAIN
        free_log_stds = spaces.actions.continuous_size if model.free_log_std else 0
        return cls(
            spaces,
            towers,
            pointers,
            Dense(towers[POLICY].width, outputs, HEAD_GAIN, is_orthogonal),
            Dense(towers.get(VALUE, towers[POLICY]).width, 1, value_gain, is_orthogonal),
            LogStd(free_log_stds, is_orthogonal) if free_log_stds else None,
        )

    @property
    def critic_inputs(self) -> int:
        """The size of a central critic's global state."""
        return self.spaces.critic_inputs

    @property
    def value_tower(self) -> str:
        return VALUE if VALUE in self.towers else POLICY

    @property
    def state_size(self) -> int:
        """The width of each tower's recurrent layer, or 0."""
        rnn = self.towers[POLICY].rnn
        return rnn.outputs if rnn else 0

    @cached_property
    def state_keys(self) -> list[str]:
        """Names for the parts of the recurrent state."""
        layers = ((name, each.rnn) for name, each in self.towers.items() if each.rnn)
        return [f"{name}/{part}" for name, layer in layers for part in layer.state_parts]

    @cached_property
    def keys(self) -> dict[Layer, list[str]]:
        """The names of each layer's weights."""
        layers: dict[str, Layer | None] = {
            f"{tower}/{name}": layer
            for tower, each in self.towers.items()
            for name, layer in each.layers.items()
        }
        layers |= {name: getattr(self, name) for name in ("policy_head", "value_head", "log_std")}
        return {each: [f"{name}/{k}" for k in each.shapes] for name, each in layers.items() if each}

    @cached_property
    def shapes(self) -> Shapes:
        """Of all its weights, in the order that they have in a vector."""
        pairs = (zip(keys, layer.shapes.values(), strict=True) for layer, keys in self.keys.items())
        return {key: shape for each in pairs for key, shape in each}

    @cached_property
    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """As the forward pass takes them. A bias is a matrix of one row."""
        return {key: (math.prod(shape[:-1]), shape[-1]) for key, shape in self.shapes.items()}

    @cached_property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def activations(self) -> int:
        """How many numbers a gradient step keeps for each row."""
        uses = (each for tower in self.towers.values() for each in tower.uses.items())
        count = sum(n * layer.outputs for layer, n in uses) + self.policy_head.outputs + 1
        return count + 3 * self.state_size * len(self.towers)

    def initial_weights(self, rng: np.random.Generator) -> Arrays:
        drawn = (array for layer in self.keys for array in layer.initial_weights(rng))
        return dict(zip(self.shapes, drawn, strict=True))

    def in_order(self, weights: Arrays) -> list[np.ndarray]:
        """Raises ValueError if they are another network's."""
        if unknown := weights.keys() ^ self.shapes.keys():
            key = min(unknown)
            raise ValueError(f"it has {key} to spare" if key in weights else f"it lacks {key}")
        for key, shape in self.shapes.items():
            if weights[key].shape != shape:
                raise ValueError(f"{key} has shape {weights[key].shape}, not {shape}")
        return [weights[key] for key in self.shapes]
