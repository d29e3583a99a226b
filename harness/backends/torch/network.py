"""The built-in network: convolutions for images, dense layers, an optional LSTM, and two heads."""

import math
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.envs.vector.global_state import VIEW
from harness.models import spec as architecture
from harness.models.numpy_mlp import DenseWeights, Layer
from harness.spaces.encoders import Image, RepeatedSpan
from harness.spaces.masks import MASKED_LOGIT


class _TanhBySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        outputs = inputs.mul(2).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


class _Tanh(nn.Module):
    """PyTorch's tanh comes from MKL, and on an AMD CPU it was a third of a small net's update."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_large = not torch.jit.is_tracing() and inputs.is_cpu and inputs.numel() > 20_000
        return _TanhBySigmoid.apply(inputs) if is_large else inputs.tanh()


_ACTIVATIONS = {
    "tanh": _Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}


def _dense(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(architecture.dense_kernel(inputs, outputs, gain).T))
        layer.bias.zero_()
    return layer


class ConvEncoder(nn.Module):
    def __init__(self, image: Image, model: Model) -> None:
        super().__init__()
        self.image = image
        channels, sides = image.shape[0 if image.channels_first else 2], image.sides
        self.layers = nn.Sequential()
        for layer in architecture.convolutions(model, image):
            conv = nn.Conv2d(
                channels, layer.channels, layer.kernel, layer.stride, layer.kernel // 2
            )
            self.layers.extend([conv, _ACTIVATIONS[model.conv_activation]()])
            channels, sides = layer.channels, tuple(map(layer.side_after, sides))
        self.width = channels * math.prod(sides)

    def forward(self, rows: Tensor) -> Tensor:
        pixels = rows[:, self.image.start : self.image.stop].reshape(-1, *self.image.shape)
        if not self.image.channels_first:
            pixels = pixels.permute(0, 3, 1, 2)
        return torch.flatten(self.layers(pixels), 1)


class _Attention(nn.Module):
    def __init__(self, items: RepeatedSpan, others: int, model: Model) -> None:
        super().__init__()
        self.items, size, gain = items, model.attention_size, architecture.HIDDEN_GAIN
        self.from_item, self.from_own = (
            _dense(items.item_size, size, gain),
            _dense(others, size, gain),
        )
        self.deeper = _dense(size, size, gain)
        self.score = _dense(size, architecture.ATTENTION_HEADS, gain)
        self.activate = _ACTIVATIONS[model.fcnet_activation]()

    def forward(self, rows: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled items, and each place's embedding up to the last place that any row fills."""
        items = self.items
        places = rows[:, items.start : items.stop].reshape(-1, items.max_len, 1 + items.item_size)
        # A GPU would have to stop for the count, and a trace would keep it.
        if rows.is_cpu and not torch.jit.is_tracing():
            longest = (places[..., 0] * torch.arange(1, items.max_len + 1)).max()
            places = places[:, : max(1, int(longest))]
        filled = places[..., :1]
        embedded = self.from_item(places[..., 1:] * filled) + self.from_own(own)[:, None]
        embedded = self.activate(self.deeper(self.activate(embedded))) * filled
        weights = (self.score(embedded) + MASKED_LOGIT * (1 - filled)).softmax(1)
        return (weights.transpose(1, 2) @ embedded).flatten(1), embedded


class _Tower(nn.Module):
    def __init__(self, inputs: architecture.InputSplit, model: Model) -> None:
        super().__init__()
        eyes = [ConvEncoder(image, model) for image in inputs.images]
        self.eyes, self.inputs = nn.ModuleList(eyes), inputs
        self.width = sum(eye.width for eye in eyes) + sum(s.stop - s.start for s in inputs.spans)
        self.width += len(inputs.lists)
        self.sets = nn.ModuleList(_Attention(each, self.width, model) for each in inputs.lists)
        self.width += len(inputs.lists) * architecture.ATTENTION_HEADS * model.attention_size
        self.body = nn.Sequential()
        for width in model.fcnet_hiddens:
            dense = _dense(self.width, width, architecture.HIDDEN_GAIN)
            self.body.extend([dense, _ACTIVATIONS[model.fcnet_activation]()])
            self.width = width
        self.lstm = None
        if model.use_lstm:
            self.lstm = nn.LSTM(self.width, model.lstm_cell_size, batch_first=True)
            self.width = model.lstm_cell_size

    def forward(self, rows: Tensor, state: Any) -> tuple[Tensor, Any, list[Tensor]]:
        """The last hidden layer, the new state, and the embedded items of each list."""
        inputs, items = self.inputs, []
        if not inputs.is_plain:
            parts = [eye(rows) for eye in self.eyes] + [rows[:, span] for span in inputs.spans]
            flags = (rows[:, each.start : each.stop : 1 + each.item_size] for each in inputs.lists)
            own = torch.cat(parts + [each.mean(1, keepdim=True) for each in flags], dim=1)
            sets = [attend(rows, own) for attend in self.sets]
            rows = torch.cat([own, *(pooled for pooled, _ in sets)], dim=1)
            items = [embedded for _, embedded in sets]
        hidden = self.body(rows)
        if self.lstm is None:
            return hidden, None, items
        sequences = hidden.reshape(state["h"].shape[0], -1, hidden.shape[-1])
        hidden, (h, c) = self.lstm(sequences, (state["h"][None], state["c"][None]))
        return hidden, {"h": h[0], "c": c[0]}, items


class Network(TorchRLModule, ValueFunctionAPI):
    def __init__(self, layout: PolicySpaces, model: Model, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._size = math.prod(arguments["observation_space"].shape)
        names = ["policy"] if model.vf_share_layers else ["policy", "value"]
        inputs = {
            n: architecture.InputSplit.of(layout, model, for_value=n == "value") for n in names
        }
        if self._size != layout.size:
            # A connector has changed the rows, so the images are not where they were.
            plain = architecture.InputSplit(self._size, (), (), (slice(0, self._size),))
            inputs = dict.fromkeys(names, plain)
        towers = {name: _Tower(each, model) for name, each in inputs.items()}
        self.towers, self._lists = nn.ModuleDict(towers), layout.observations.lists
        self._critic_inputs = layout.critic_inputs
        self._pointers = architecture.PointerHeadSpec.of(layout, model)
        self.register_buffer("_order", torch.tensor(self._pointers.order), persistent=False)
        self._memory = model.lstm_cell_size if model.use_lstm else 0
        free = layout.actions.continuous_size * model.free_log_std
        self.log_std = nn.Parameter(torch.zeros(free)) if free else None
        # This head gives each pointer's query too, after the ordinary logits.
        units = self._pointers.plain + len(self._pointers.lists) * model.attention_size
        self.policy_head = _dense(towers["policy"].width, units, architecture.HEAD_GAIN)
        self.value_head = _dense(towers[names[-1]].width, 1, architecture.HEAD_GAIN)

    def get_initial_state(self) -> dict[str, Any]:
        zeros = np.zeros(self._memory, np.float32)
        return {name: {"h": zeros, "c": zeros} for name in self.towers} if self._memory else {}

    def dense_weights(self) -> DenseWeights:
        def arrays(layer: Any) -> Layer:
            return layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy()

        towers = [[arrays(each) for each in tower.body[::2]] for tower in self.towers.values()]
        log_std = None if self.log_std is None else self.log_std.detach().numpy()
        return DenseWeights(towers, arrays(self.policy_head), arrays(self.value_head), log_std)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        rows, states = batch[Columns.OBS].reshape(-1, self._size), batch.get(Columns.STATE_IN, {})
        seen = dict.fromkeys(self.towers, rows)
        if self._critic_inputs:
            seen["value"] = torch.cat([rows, batch[VIEW].reshape(-1, self._critic_inputs)], dim=1)
        outputs = {name: tower(seen[name], states.get(name)) for name, tower in self.towers.items()}
        logits = self.policy_head(outputs["policy"][0])
        if self._pointers.lists:
            logits = self._point(logits.flatten(0, -2), outputs["policy"][2]).reshape(
                *logits.shape[:-1], -1
            )
        if self.log_std is not None:
            logits = torch.cat([logits, self.log_std.expand(*logits.shape[:-1], -1)], dim=-1)
        result = {Columns.ACTION_DIST_INPUTS: logits}
        result[Columns.EMBEDDINGS] = outputs.get("value", outputs["policy"])[0]
        if self._memory:
            result[Columns.STATE_OUT] = {name: state for name, (_, state, _) in outputs.items()}
        return result

    def _point(self, head: Tensor, items: list[Tensor]) -> Tensor:
        pointers = self._pointers
        parts, queries = [head[:, : pointers.plain]], head[:, pointers.plain :]
        for number, query in zip(
            pointers.lists, queries.chunk(len(pointers.lists), 1), strict=True
        ):
            scores = (items[number] * query[:, None]).sum(-1)
            missing = self._lists[number].max_len - int(scores.shape[1])
            parts.append(nn.functional.pad(scores, (0, missing)))
        return torch.cat(parts, dim=1).index_select(1, self._order)

    def forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        # RLlib's would set the mode of every layer at every step. The learner's stays in training.
        return self._forward(batch)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        if embeddings is None:
            embeddings = self._forward(batch)[Columns.EMBEDDINGS]
        return self.value_head(embeddings).squeeze(-1)
