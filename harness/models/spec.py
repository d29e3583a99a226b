"""The built-in network's shape, which both frameworks follow."""

from dataclasses import dataclass

import numpy as np

from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.spaces.encoders import Image, RepeatedSpan
from harness.spaces.masks import MASK

HIDDEN_GAIN, HEAD_GAIN = 1.0, 0.01
ATTENTION_HEADS = 4


@dataclass(frozen=True)
class Convolution:
    """Padded by half the kernel on each side."""

    channels: int
    kernel: int
    stride: int

    def side_after(self, side: int) -> int:
        return (side + 2 * (self.kernel // 2) - self.kernel) // self.stride + 1


def convolutions(model: Model, image: Image) -> list[Convolution]:
    """The user's filters, or else as many as bring the image down to 8 pixels a side or fewer."""
    if model.conv_filters:
        return [Convolution(*layer) for layer in model.conv_filters]
    side = max(image.sides)
    layers = [Convolution(16, 7, 4) if side >= 64 else Convolution(16, 3, 2)]
    while (side := layers[-1].side_after(side)) > 8:
        layers.append(Convolution(min(64, 2 * layers[-1].channels), 3, 2))
    return layers


@dataclass(frozen=True)
class InputSplit:
    """How a tower splits its row.

    With attention, each item of a list is embedded by two layers that also see the row's other
    parts. Each head takes a mean of the embeddings, weighted by a softmax of learned scores over
    the filled places. The means join the other parts, with the share of places that are filled.
    """

    size: int
    images: tuple[Image, ...]
    lists: tuple[RepeatedSpan, ...]
    spans: tuple[slice, ...]
    """The plain numbers."""

    @classmethod
    def of(cls, layout: PolicySpaces, model: Model, *, for_value: bool) -> "InputSplit":
        codec, size = layout.observations, layout.size + layout.critic_inputs * for_value
        lists = codec.lists if model.encoder == "attention" else ()
        parts: list[Image | RepeatedSpan] = [*codec.images, *lists]
        taken = [(part.start, part.stop) for part in parts]
        # A mask follows the order of the list, which must not reach the value.
        if lists and layout.masked and (mask := codec.span_of(MASK)):
            taken.append((mask.start, mask.stop))
        edges = [0, *(edge for span in sorted(taken) for edge in span), size]
        spans = [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        return cls(size, codec.images, lists, tuple(spans))

    @property
    def is_plain(self) -> bool:
        return not (self.images or self.lists)


@dataclass(frozen=True)
class PointerHeadSpec:
    """The options that pick an item of a list. Each is scored by the product of that item's
    embedding and a query from the last hidden layer, so reordering the list reorders the scores."""

    lists: tuple[int, ...]
    """For each choice that picks an item, the number of its list."""
    plain: int
    """How many logits the ordinary head gives."""
    order: tuple[int, ...]
    """Where each logit is among the ordinary head's, followed by each pointer's."""

    @classmethod
    def of(cls, layout: PolicySpaces, model: Model) -> "PointerHeadSpec":
        actions, first = layout.actions, model.neighbour_action
        lists = (
            layout.observations.lists if model.encoder == "attention" and first != "none" else ()
        )
        pointed: list[int] = []
        places: list[int] = []
        for start, options in zip(actions.offsets.tolist(), actions.discrete_sizes, strict=True):
            for number, each in enumerate(lists):
                spare = options - each.max_len
                if 0 <= spare <= 1 if isinstance(first, str) else spare >= first:
                    begin = start + (spare if isinstance(first, str) else first)
                    pointed.append(number)
                    places += range(begin, begin + each.max_len)
                    break
        count = actions.logits - actions.continuous_size * model.free_log_std
        others = sorted(set(range(count)) - set(places))
        return cls(tuple(pointed), len(others), tuple(np.argsort(others + places).tolist()))


def dense_kernel(inputs: int, outputs: int, gain: float) -> np.ndarray:
    """Random weights whose columns have the length `gain`, from the seed that RLlib has set."""
    kernel = np.random.standard_normal((inputs, outputs))
    return (gain * kernel / np.linalg.norm(kernel, axis=0)).astype(np.float32)
