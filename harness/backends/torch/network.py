"""The built-in network: convolutions for images, dense layers, an optional LSTM, and two heads."""

import math
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from harness.backends import architecture
from harness.backends.dense_actor import DenseWeights, Layer
from harness.config import Model
from harness.envs.encoders import Image
from harness.envs.layout import PolicyLayout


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
        is_large = inputs.is_cpu and inputs.numel() > 20_000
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


class _Eye(nn.Module):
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


class _Tower(nn.Module):
    def __init__(self, images: tuple[Image, ...], size: int, model: Model) -> None:
        super().__init__()
        eyes = [_Eye(image, model) for image in images]
        self.eyes, self.spans = nn.ModuleList(eyes), architecture.vector_spans(images, size)
        self.width = sum(eye.width for eye in eyes) + sum(s.stop - s.start for s in self.spans)
        self.body = nn.Sequential()
        for width in model.fcnet_hiddens:
            dense = _dense(self.width, width, architecture.HIDDEN_GAIN)
            self.body.extend([dense, _ACTIVATIONS[model.fcnet_activation]()])
            self.width = width
        self.lstm = None
        if model.use_lstm:
            self.lstm = nn.LSTM(self.width, model.lstm_cell_size, batch_first=True)
            self.width = model.lstm_cell_size

    def forward(self, rows: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.eyes:
            parts = [eye(rows) for eye in self.eyes] + [rows[:, span] for span in self.spans]
            rows = torch.cat(parts, dim=1)
        hidden = self.body(rows)
        if self.lstm is None:
            return hidden, None
        sequences = hidden.reshape(len(state["h"]), -1, hidden.shape[-1])
        hidden, (h, c) = self.lstm(sequences, (state["h"][None], state["c"][None]))
        return hidden, {"h": h[0], "c": c[0]}


class Network(TorchRLModule, ValueFunctionAPI):
    def __init__(self, layout: PolicyLayout, model: Model, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._size = math.prod(arguments["observation_space"].shape)
        # A connector may have changed the rows, and then the images are not where they were.
        images = layout.observations.images if self._size == layout.size else ()
        names = ["policy"] if model.vf_share_layers else ["policy", "value"]
        towers = {name: _Tower(images, self._size, model) for name in names}
        self.towers, width = nn.ModuleDict(towers), towers["policy"].width
        self._memory = model.lstm_cell_size if model.use_lstm else 0
        free = layout.actions.reals * model.free_log_std
        self.log_std = nn.Parameter(torch.zeros(free)) if free else None
        self.policy_head = _dense(width, layout.actions.logits - free, architecture.HEAD_GAIN)
        self.value_head = _dense(width, 1, architecture.HEAD_GAIN)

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
        outputs = {name: tower(rows, states.get(name)) for name, tower in self.towers.items()}
        logits = self.policy_head(outputs["policy"][0])
        if self.log_std is not None:
            logits = torch.cat([logits, self.log_std.expand(*logits.shape[:-1], -1)], dim=-1)
        result = {Columns.ACTION_DIST_INPUTS: logits}
        result[Columns.EMBEDDINGS] = outputs.get("value", outputs["policy"])[0]
        if self._memory:
            result[Columns.STATE_OUT] = {name: state for name, (_, state) in outputs.items()}
        return result

    def forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        # RLlib's would set the mode of every layer at every step. The learner's stays in training.
        return self._forward(batch)

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        if embeddings is None:
            embeddings = self._forward(batch)[Columns.EMBEDDINGS]
        return self.value_head(embeddings).squeeze(-1)
