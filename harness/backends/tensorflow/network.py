"""The built-in network, made from its NetworkSpec.

Checkpoints store the variables by position, which follows from how each tower's layers are
connected. That order may not change.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from harness.backends.tensorflow.layers import conv, dense, layer_norm, rnn
from harness.envs.layout import PolicySpaces
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.layers import Layer, Weights
from harness.models.spec import (
    POLICY,
    VALUE,
    AttentionSpec,
    ConvEncoderSpec,
    HiddenSpec,
    NetworkSpec,
    TowerSpec,
)
from harness.spaces.masks import MASKED_LOGIT

InitialWeights = Mapping[Layer, Weights]
layers = tf.keras.layers


def _conv_encoder(rows: Any, spec: ConvEncoderSpec, initial: InitialWeights) -> Any:
    image = spec.image
    pixels = layers.Reshape(image.shape)(rows[:, image.start : image.stop])
    if image.channels_first:
        pixels = layers.Permute((2, 3, 1))(pixels)
    for layer in spec.layers:
        pixels = conv(layer, initial[layer])(layers.ZeroPadding2D(layer.padding)(pixels))
    return layers.Flatten()(pixels)


class Attention(tf.keras.layers.Layer):
    def __init__(self, spec: AttentionSpec, initial: InitialWeights) -> None:
        super().__init__()
        self._items, self._width = spec.items, spec.width
        self._activate = tf.keras.activations.get(spec.activation)
        self._dense = [dense(layer, initial[layer]) for layer in spec.layers]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: list[Any], training: bool | None = None) -> list[Any]:
        """The pooled items, and each item's embedding, as far as the batch's longest list goes."""
        (rows, own), items = inputs, self._items
        from_item, from_own, deeper, score = self._dense
        padded = tf.reshape(
            rows[:, items.start : items.stop], [-1, items.max_len, 1 + items.item_size]
        )
        positions = np.arange(1.0, items.max_len + 1, dtype=np.float32)
        longest = tf.reduce_max(tf.cast(padded[..., 0], tf.float32) * positions)
        padded = padded[:, : tf.cast(tf.maximum(longest, 1.0), tf.int32)]
        present = padded[..., :1]
        embedded = self._activate(from_item(padded[..., 1:] * present) + from_own(own)[:, None])
        embedded = self._activate(deeper(embedded)) * present
        scores = tf.transpose(score(embedded) + MASKED_LOGIT * (1 - present), [0, 2, 1])
        return [tf.reshape(tf.nn.softmax(scores) @ embedded, [-1, self._width]), embedded]


def _hidden_layers(spec: HiddenSpec, initial: InitialWeights) -> list[Any]:
    if spec.norm is None:
        return [dense(spec.dense, initial[spec.dense], spec.activation)]
    norm = layer_norm(spec.norm, initial[spec.norm])
    return [dense(spec.dense, initial[spec.dense]), norm, layers.Activation(spec.activation)]


class Tower:
    def __init__(self, spec: TowerSpec, initial: InitialWeights) -> None:
        hidden = rows = layers.Input((spec.input_size,))
        if spec.has_encoders:
            parts = [_conv_encoder(rows, each, initial) for each in spec.conv_encoders]
            parts += [rows[:, span] for span in spec.vector_spans]
            for items in (each.items for each in spec.attention):
                present = rows[:, items.start : items.stop : 1 + items.item_size]
                parts.append(tf.reduce_mean(present, axis=1, keepdims=True))
            hidden = layers.Concatenate()(parts)
        attended = [Attention(each, initial)([rows, hidden]) for each in spec.attention]
        if attended:
            hidden = layers.Concatenate()([hidden, *(pooled for pooled, _ in attended)])
        self.hidden = [layer for each in spec.hidden for layer in _hidden_layers(each, initial)]
        for layer in self.hidden:
            hidden = layer(hidden)
        self.body = tf.keras.Model(rows, {"hidden": hidden, "items": [e for _, e in attended]})
        self.rnn = rnn(spec.rnn, initial[spec.rnn]) if spec.rnn else None

    def __call__(self, rows: Any, state: list[Any], one_step: bool) -> tuple[Any, list[Any], Any]:
        """The last hidden layer, the new recurrent state, and the item embeddings of each list."""
        outputs = self.body(rows)
        hidden, embeddings = outputs["hidden"], outputs["items"]
        if self.rnn is None:
            return hidden, [], embeddings
        if one_step:
            hidden, state = self.rnn.cell(hidden, state)
            return hidden, [tf.cast(part, tf.float32) for part in state], embeddings
        # Padding comes after a sequence's real rows, so it needs no mask here.
        sequences = tf.reshape(hidden, [tf.shape(state[0])[0], -1, hidden.shape[-1]])
        hidden, *state = self.rnn(
            sequences, initial_state=[tf.cast(s, hidden.dtype) for s in state]
        )
        state = [tf.cast(part, tf.float32) for part in state]
        return tf.reshape(hidden, [-1, self.rnn.units]), state, embeddings


class Network(TFModelV2):
    def __init__(
        self,
        spec: NetworkSpec,
        rng: np.random.Generator,
        spaces: PolicySpaces,
        model_config: Any,
        name: str,
    ) -> None:
        actions = spaces.actions
        super().__init__(spaces.flat_space, actions.flat_space, actions.logits, model_config, name)
        self.spec, initial = spec, spec.initial_weights(rng)
        self.towers = {name: Tower(tower, initial) for name, tower in spec.towers.items()}
        self.policy_head = dense(spec.policy_head, initial[spec.policy_head], dtype="float32")
        self.policy_head.build((None, spec.policy_head.inputs))
        self.value_head = dense(spec.value_head, initial[spec.value_head], dtype="float32")
        self.value_head.build((None, spec.value_head.inputs))
        count = spec.free_log_stds
        self.log_std = tf.Variable(tf.zeros(count), name="log_std") if count else None

    def get_initial_state(self) -> list[np.ndarray]:
        """Each tower's h, and an LSTM's c."""
        count = len(self.spec.state_names) * len(self.towers)
        return [np.zeros(self.spec.state_size, np.float32) for _ in range(count)]

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Any, list[Any]]:
        outputs = {name: self._run_tower(name, input_dict, state) for name in self.towers}
        self._values = self.value_head(outputs[self.spec.value_tower][0])
        hidden, _, embeddings = outputs[POLICY]
        return self._logits(hidden, embeddings), [
            s for _, after, _ in outputs.values() for s in after
        ]

    def value_function(self) -> Any:
        return tf.reshape(self._values, [-1])

    def act(self, inputs: dict[str, Any], state: list[Any]) -> tuple[Any, list[Any]]:
        """The logits and the new state for one step, which needs no loop over time."""
        hidden, after, embeddings = self._run_tower(POLICY, inputs, state, one_step=True)
        if state and VALUE in self.towers:  # Acting needs no value, but that tower's state moves.
            after += self._run_tower(VALUE, inputs, state, one_step=True)[1]
        return self._logits(hidden, embeddings), after

    def compute_logits(self, inputs: dict[str, Any]) -> Any:
        hidden, _, embeddings = self._run_tower(POLICY, inputs, self._state_in(inputs))
        return self._logits(hidden, embeddings)

    def compute_values(self, inputs: dict[str, Any]) -> Any:
        hidden, _, _ = self._run_tower(self.spec.value_tower, inputs, self._state_in(inputs))
        return self.value_head(hidden)[:, 0]

    def variables(self, as_dict: bool = False) -> Any:
        # RLlib finds variables by name, and would drop all but one of those that share a name.
        parts = [part for each in self.towers.values() for part in (each.body, each.rnn) if part]
        found = [v for part in (*parts, self.policy_head, self.value_head) for v in part.weights]
        found += [] if self.log_std is None else [self.log_std]
        return {str(index): each for index, each in enumerate(found)} if as_dict else found

    def _state_in(self, inputs: dict[str, Any]) -> list[Any]:
        return [inputs[f"state_in_{index}"] for index in range(len(self.get_initial_state()))]

    def _run_tower(
        self, name: str, inputs: Any, state: list[Any], one_step: bool = False
    ) -> tuple[Any, list[Any], Any]:
        rows = tf.reshape(inputs["obs"], [-1, self.spec.towers[POLICY].input_size])
        if name == VALUE and self.spec.critic_inputs:
            rows = tf.concat([rows, inputs[GLOBAL_STATE]], 1)
        parts = len(self.spec.state_names)
        own_state = state[parts:] if name == VALUE else state[:parts]
        return self.towers[name](rows, list(map(tf.convert_to_tensor, own_state)), one_step)

    def _logits(self, hidden: Any, embeddings: list[Any]) -> Any:
        logits = self.policy_head(hidden)
        if self.spec.pointers.lists:
            logits = self._point(logits, embeddings)
        if self.log_std is not None:
            logits = tf.concat([logits, tf.tile(self.log_std[None], [tf.shape(logits)[0], 1])], 1)
        return logits

    def _point(self, head: Any, embeddings: list[Any]) -> Any:
        pointers, attention = self.spec.pointers, self.spec.towers[POLICY].attention
        parts = [head[:, : pointers.ordinary]]
        queries = tf.split(head[:, pointers.ordinary :], len(pointers.lists), 1)
        for index, query in zip(pointers.lists, queries, strict=True):
            logits = (tf.cast(embeddings[index], tf.float32) @ query[..., None])[..., 0]
            missing = attention[index].items.max_len - tf.shape(logits)[1]
            parts.append(tf.pad(logits, [[0, 0], [0, missing]]))
        return tf.gather(tf.concat(parts, 1), np.array(pointers.order), axis=1)
