"""Models that use what RLlib's Policy stack offers: fields by name, and view requirements."""

import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.policy.view_requirement import ViewRequirement


class ByField(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, width):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        assert set(obs_space.original_space.spaces) == {"own", "peers"}
        self.norm = tf.keras.layers.BatchNormalization()
        self.hidden = tf.keras.layers.Dense(width, "tanh", name="hidden")
        self.head = tf.keras.layers.Dense(num_outputs + 1, name="head")

    def forward(self, input_dict, state, seq_lens):
        own, peers = input_dict["obs"]["own"], input_dict["obs"]["peers"]
        ranges = tf.reduce_sum(peers.values["range"], axis=1)
        counts = self.norm(peers.lengths[:, None], training=input_dict.is_training)
        self.out = self.head(self.hidden(tf.concat([own["wanted"], ranges, counts], axis=1)))
        return self.out[:, 1:], state

    def value_function(self):
        return self.out[:, 0]


class ValuesLastReward(TFModelV2):
    """Asks RLlib's sampler for the previous reward, and gives ten times that as its value."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.view_requirements["prev_rewards"] = ViewRequirement("rewards", shift=-1)
        self.head = tf.keras.layers.Dense(num_outputs, name="head")

    def forward(self, input_dict, state, seq_lens):
        self.values = 10 * tf.cast(input_dict["prev_rewards"], tf.float32)
        return self.head(input_dict["obs_flat"]), state

    def value_function(self):
        return self.values


class Counting(TFModelV2):
    """Values a row at its step in the episode. It takes no sequence longer than max_seq_len."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.logits = tf.Variable(tf.zeros((model_config["max_seq_len"], 2)), name="logits")
        self.lengths = []

    def get_initial_state(self):
        return [tf.zeros(1)]

    def forward(self, input_dict, state, seq_lens):
        self.lengths.append(seq_lens)
        length = tf.reduce_max(seq_lens)
        self.values = tf.reshape(state[0] + tf.cast(tf.range(length), tf.float32), [-1])
        logits = tf.tile(self.logits[:length], [tf.size(seq_lens), 1])
        logits = tf.reshape(logits, [tf.shape(input_dict["obs_flat"])[0], -1])  # No static width.
        return logits, [state[0] + tf.cast(seq_lens, tf.float32)[:, None]]

    def value_function(self):
        return self.values


class ForShelf(TFModelV2):
    """Picks the item's remainder by 3, and turns the dial to where its weight says."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        assert obs_space.original_space["weight"].high == 100 and action_space[0].high == 10
        self.value = tf.keras.layers.Embedding(10, 1, name="value")

    def forward(self, input_dict, state, seq_lens):
        seen = input_dict["obs"]
        item = tf.cast(seen["item"][:, 0], tf.int32)
        self.values = self.value(item)[:, 0]
        dial = [seen["weight"] / 50, tf.zeros_like(seen["weight"]) - 15]
        return tf.concat([*dial, tf.math.log(tf.one_hot(item % 3, 3))], axis=1), state

    def value_function(self):
        return self.values


class PassesOn(TFModelV2):
    """Hands the LSTM round it the observation as it is."""

    def forward(self, input_dict, state, seq_lens):
        return input_dict["obs_flat"], state


class FailsBackwards(ValuesLastReward):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, width):
        TFModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.head = tf.keras.layers.Dense(num_outputs, name="head")

    def forward(self, input_dict, state, seq_lens):
        logits = self.head(input_dict["obs_flat"])
        self.values = tf.sqrt(0 * logits[:, 0])
        return logits, state
