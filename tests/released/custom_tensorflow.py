import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2


class Custom(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.num_outputs = num_outputs or 3
        layers = tf.keras.layers
        rows = layers.Input(obs_space.shape)
        hidden = layers.Dense(3, "tanh")(layers.BatchNormalization()(rows))
        heads = [layers.Dense(self.num_outputs)(hidden), layers.Dense(1)(hidden)]
        self.network = tf.keras.Model(rows, heads)

    def forward(self, input_dict, state, seq_lens):
        outputs, self.values = self.network(input_dict["obs_flat"])
        return outputs, state

    def value_function(self):
        return tf.reshape(self.values, [-1])
