"""The built-in network: convolutions for images, dense layers, an optional LSTM, and two heads."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from harness.backends import architecture
from harness.backends.dense_actor import DenseWeights, Layer
from harness.config import Model
from harness.envs.encoders import Image
from harness.envs.layout import PolicyLayout

layers = tf.keras.layers


def _dense(units: int, gain: float, activation: str | None = None) -> Any:
    def kernel(shape: Any, dtype: Any = None) -> Any:
        return tf.constant(architecture.dense_kernel(shape[0], shape[1], gain))

    return layers.Dense(units, activation, kernel_initializer=kernel)


class _Tower(tf.Module):
    def __init__(self, layout: PolicyLayout, model: Model) -> None:
        super().__init__()
        images = layout.observations.images
        rows = layers.Input((layout.size,))
        parts = [self._see(rows, image, model) for image in images]
        parts += [
            rows[:, span] for span in architecture.vector_spans(images, layout.size) if images
        ]
        hidden = layers.Concatenate()(parts) if parts else rows
        for width in model.fcnet_hiddens:
            hidden = _dense(width, architecture.HIDDEN_GAIN, model.fcnet_activation)(hidden)
        self.body = tf.keras.Model(rows, hidden)
        self.width = hidden.shape[-1]
        self.lstm = None
        if model.use_lstm:
            self.lstm = layers.LSTM(model.lstm_cell_size, return_sequences=True, return_state=True)
            self.lstm.build((None, None, self.width))

    @staticmethod
    def _see(rows: Any, image: Image, model: Model) -> Any:
        pixels = layers.Reshape(image.shape)(rows[:, image.start : image.stop])
        if image.channels_first:
            pixels = layers.Permute((2, 3, 1))(pixels)
        for layer in architecture.convolutions(model, image):
            pixels = layers.Conv2D(
                layer.channels, layer.kernel, layer.stride, activation=model.conv_activation
            )(layers.ZeroPadding2D(layer.kernel // 2)(pixels))
        return layers.Flatten()(pixels)

    def __call__(self, rows: Any, state: list[Any], one_step: bool) -> tuple[Any, list[Any]]:
        hidden = self.body(rows)
        if self.lstm is None:
            return hidden, []
        if one_step:
            hidden, state = self.lstm.cell(hidden, state)
            return hidden, list(state)
        # Padding follows a sequence's real rows, so it needs no mask here.
        sequences = tf.reshape(hidden, [tf.shape(state[0])[0], -1, self.width])
        hidden, *state = self.lstm(sequences, initial_state=state)
        return tf.reshape(hidden, [-1, self.lstm.units]), state


class Network(TFModelV2):
    one_step = False
    """Set while acting, when each sequence is a single row and needs no loop."""

    def __init__(self, layout: PolicyLayout, model: Model, model_config: Any, name: str) -> None:
        actions = layout.actions
        super().__init__(layout.flat_space, actions.flat_space, actions.logits, model_config, name)
        self._size = layout.size
        self._memory = model.lstm_cell_size if model.use_lstm else 0
        self.towers = [_Tower(layout, model) for _ in range(1 if model.vf_share_layers else 2)]
        free = actions.reals * model.free_log_std
        self.log_std = tf.Variable(tf.zeros(free), name="log_std") if free else None
        self.heads = [_dense(units, architecture.HEAD_GAIN) for units in (actions.logits - free, 1)]
        for head in self.heads:
            head.build((None, self._memory or self.towers[0].width))

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Any, list[Any]]:
        rows = tf.reshape(input_dict["obs"], [-1, self._size])
        state = [tf.convert_to_tensor(part) for part in state]
        outputs = [
            tower(rows, state[2 * index : 2 * index + 2], self.one_step)
            for index, tower in enumerate(self.towers)
        ]
        self._values = self.heads[1](outputs[-1][0])
        logits = self.heads[0](outputs[0][0])
        if self.log_std is not None:
            logits = tf.concat([logits, tf.tile(self.log_std[None], [tf.shape(logits)[0], 1])], 1)
        return logits, [part for _, after in outputs for part in after]

    def value_function(self) -> Any:
        return tf.reshape(self._values, [-1])

    def get_initial_state(self) -> list[np.ndarray]:
        count = 2 * len(self.towers) if self._memory else 0
        return [np.zeros(self._memory, np.float32) for _ in range(count)]

    def dense_weights(self) -> DenseWeights:
        def arrays(layer: Any) -> Layer:
            return layer.kernel.numpy(), layer.bias.numpy()

        towers = [[arrays(each) for each in t.body.layers if each.weights] for t in self.towers]
        log_std = None if self.log_std is None else self.log_std.numpy()
        return DenseWeights(towers, arrays(self.heads[0]), arrays(self.heads[1]), log_std)

    def variables(self, as_dict: bool = False) -> Any:
        # RLlib finds variables by name, and drops all but one of those that share a name.
        parts = [part for tower in self.towers for part in (tower.body, tower.lstm) if part]
        found = [variable for part in parts + self.heads for variable in part.weights]
        found += [] if self.log_std is None else [self.log_std]
        return {str(index): each for index, each in enumerate(found)} if as_dict else found
