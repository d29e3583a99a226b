"""The built-in network: convolutions for images, dense layers, an optional LSTM, and two heads."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.envs.vector.global_state import VIEW
from harness.models import spec as architecture
from harness.models.numpy_mlp import DenseWeights, Layer
from harness.spaces.encoders import Image, RepeatedSpan
from harness.spaces.masks import MASKED_LOGIT

layers = tf.keras.layers


def _dense(units: int, gain: float, activation: str | None = None) -> Any:
    def kernel(shape: Any, dtype: Any = None) -> Any:
        return tf.constant(architecture.dense_kernel(shape[0], shape[1], gain))

    return layers.Dense(units, activation, kernel_initializer=kernel)


class _Attention(tf.keras.layers.Layer):
    def __init__(self, items: RepeatedSpan, model: Model) -> None:
        super().__init__()
        self._items, self._size = items, model.attention_size
        self._activate = tf.keras.activations.get(model.fcnet_activation)
        widths = [model.attention_size] * 3 + [architecture.ATTENTION_HEADS]
        self._dense = [_dense(width, architecture.HIDDEN_GAIN) for width in widths]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[Any], training: bool | None = None) -> list[Any]:
        """The pooled items, and each place's embedding up to the last place that any row fills."""
        (rows, own), items = inputs, self._items
        from_item, from_own, deeper, score = self._dense
        places = tf.reshape(
            rows[:, items.start : items.stop], [-1, items.max_len, 1 + items.item_size]
        )
        longest = tf.reduce_max(
            places[..., 0] * np.arange(1.0, items.max_len + 1, dtype=np.float32)
        )
        places = places[:, : tf.cast(tf.maximum(longest, 1.0), tf.int32)]
        filled = places[..., :1]
        embedded = self._activate(from_item(places[..., 1:] * filled) + from_own(own)[:, None])
        embedded = self._activate(deeper(embedded)) * filled
        scores = tf.transpose(score(embedded) + MASKED_LOGIT * (1 - filled), [0, 2, 1])
        pooled = tf.nn.softmax(scores) @ embedded
        return [tf.reshape(pooled, [-1, architecture.ATTENTION_HEADS * self._size]), embedded]


class _Tower(tf.Module):
    def __init__(self, inputs: architecture.InputSplit, model: Model) -> None:
        super().__init__()
        hidden = rows = layers.Input((inputs.size,))
        if not inputs.is_plain:
            parts = [self._see(rows, image, model) for image in inputs.images]
            parts += [rows[:, span] for span in inputs.spans]
            flags = (rows[:, each.start : each.stop : 1 + each.item_size] for each in inputs.lists)
            parts += [tf.reduce_mean(each, axis=1, keepdims=True) for each in flags]
            hidden = layers.Concatenate()(parts)
        sets = [_Attention(each, model)([rows, hidden]) for each in inputs.lists]
        if sets:
            hidden = layers.Concatenate()([hidden, *(pooled for pooled, _ in sets)])
        for width in model.fcnet_hiddens:
            hidden = _dense(width, architecture.HIDDEN_GAIN, model.fcnet_activation)(hidden)
        self.body = tf.keras.Model(rows, {"hidden": hidden, "items": [items for _, items in sets]})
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

    def __call__(self, rows: Any, state: list[Any], one_step: bool) -> tuple[Any, list[Any], Any]:
        """The last hidden layer, the new state, and the embedded items of each list."""
        outputs = self.body(rows)
        hidden, items = outputs["hidden"], outputs["items"]
        if self.lstm is None:
            return hidden, [], items
        if one_step:
            hidden, state = self.lstm.cell(hidden, state)
            return hidden, list(state), items
        # Padding follows a sequence's real rows, so it needs no mask here.
        sequences = tf.reshape(hidden, [tf.shape(state[0])[0], -1, self.width])
        hidden, *state = self.lstm(sequences, initial_state=state)
        return tf.reshape(hidden, [-1, self.lstm.units]), state, items


class Network(TFModelV2):
    one_step = False
    """Set while acting, when each sequence is a single row and needs no loop."""

    def __init__(self, layout: PolicySpaces, model: Model, model_config: Any, name: str) -> None:
        actions = layout.actions
        super().__init__(layout.flat_space, actions.flat_space, actions.logits, model_config, name)
        self._size = layout.size
        self._memory = model.lstm_cell_size if model.use_lstm else 0
        self._is_central, self._lists = bool(layout.critic_inputs), layout.observations.lists
        roles = [False] if model.vf_share_layers else [False, True]
        inputs = [architecture.InputSplit.of(layout, model, for_value=role) for role in roles]
        self.towers = [_Tower(each, model) for each in inputs]
        self._pointers = architecture.PointerHeadSpec.of(layout, model)
        free = actions.continuous_size * model.free_log_std
        self.log_std = tf.Variable(tf.zeros(free), name="log_std") if free else None
        # The first head gives each pointer's query too, after the ordinary logits.
        units = self._pointers.plain + len(self._pointers.lists) * model.attention_size
        self.heads = [_dense(each, architecture.HEAD_GAIN) for each in (units, 1)]
        for head, tower in zip(self.heads, (self.towers[0], self.towers[-1]), strict=True):
            head.build((None, self._memory or tower.width))

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Any, list[Any]]:
        rows = tf.reshape(input_dict["obs"], [-1, self._size])
        state = [tf.convert_to_tensor(part) for part in state]
        seen = [rows, tf.concat([rows, input_dict[VIEW]], 1) if self._is_central else rows]
        outputs = [
            tower(seen[index], state[2 * index : 2 * index + 2], self.one_step)
            for index, tower in enumerate(self.towers)
        ]
        self._values = self.heads[1](outputs[-1][0])
        logits = self.heads[0](outputs[0][0])
        if self._pointers.lists:
            logits = self._point(logits, outputs[0][2])
        if self.log_std is not None:
            logits = tf.concat([logits, tf.tile(self.log_std[None], [tf.shape(logits)[0], 1])], 1)
        return logits, [part for _, after, _ in outputs for part in after]

    def _point(self, head: Any, items: list[Any]) -> Any:
        pointers = self._pointers
        parts, queries = [head[:, : pointers.plain]], head[:, pointers.plain :]
        for number, query in zip(
            pointers.lists, tf.split(queries, len(pointers.lists), 1), strict=True
        ):
            scores = (items[number] @ query[..., None])[..., 0]
            missing = self._lists[number].max_len - tf.shape(scores)[1]
            parts.append(tf.pad(scores, [[0, 0], [0, missing]]))
        return tf.gather(tf.concat(parts, 1), np.array(pointers.order), axis=1)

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
