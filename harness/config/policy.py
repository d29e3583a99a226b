"""The settings of policies: their networks, and how they learn."""

from typing import Annotated, Any, Literal

from pydantic import Field

from harness.config.types import (
    Activation,
    Arguments,
    Count,
    Fraction,
    Lower,
    Natural,
    Positive,
    Schedule,
    Section,
    Text,
    Weight,
    either,
)

# Where RLlib's APPO defaults differ from its PPO defaults.
APPO_DEFAULTS: dict[str, Any] = {
    "lr": 5e-4,
    "train_batch_size": 500,
    "minibatch_size": None,
    "num_epochs": 1,
    "clip_param": 0.4,
    "vf_loss_coeff": 0.5,
    "entropy_coeff": 0.01,
    "grad_clip": 40.0,
    "use_kl_loss": False,
    "kl_coeff": 1.0,
}
NOT_IN_RLLIB = frozenset({"custom", "encoder", "attention_size", "neighbour_action", "critic"})
"""The settings of `Model` that RLlib's model config has no key for."""


class Model(Section):
    fcnet_hiddens: list[Count] = [256, 256]
    """Widths of the dense layers."""
    fcnet_activation: Activation = "tanh"
    """Activation of the dense layers."""
    conv_filters: Annotated[list[tuple[Count, Count, Count]], Field(min_length=1)] | None = None
    """`[channels, kernel, stride]` for each convolution. Default: chosen from the image's size."""
    conv_activation: Activation = "relu"
    """Activation of the convolutional layers."""
    vf_share_layers: bool = False
    """Let the value head share the policy's layers, instead of having separate ones."""
    free_log_std: bool = False
    """Learn the log standard deviation of Box actions independently of the observation."""
    use_lstm: bool = False
    """Put an LSTM after the dense layers."""
    lstm_cell_size: Count = 256
    """Width of the LSTM."""
    max_seq_len: Count = 20
    """The longest sequence that a recurrent model backpropagates through."""
    lstm_use_prev_action: bool = False
    """Append the agent's previous action to its observation."""
    lstm_use_prev_reward: bool = False
    """Append the reward for the agent's previous action to its observation."""
    encoder: Annotated[Literal["flat", "attention"], Lower] = "flat"
    """`attention` reads each `Repeated` list as a set, whatever its order and padding."""
    attention_size: Count = 32
    """Width of the embedding of each item of a `Repeated` list."""
    neighbour_action: Annotated[
        Annotated[Literal["auto", "none"], Lower] | Natural, either("auto, none or a whole number")
    ] = "auto"
    """The discrete action that picks a `Repeated` list's first item. `auto` infers 0 or 1 from the
    sizes of the action and the list."""
    critic: Annotated[Literal["own", "central"], Lower] = "own"
    """`central` also gives the value function the environment's `state()`, or if it has none, the
    mean observation of each policy's agents."""
    custom: Text | None = None
    """`file.py:Class` or `module:Class`: a TFModelV2 on TensorFlow, an RLModule on PyTorch."""
    custom_model_config: Arguments = {}
    """Arguments for the custom model."""


class Training(Section):
    lr: Schedule = 5e-5
    """Learning rate, or a schedule: `[[environment step, value], ...]`, linear between points."""
    gamma: Fraction = 0.99
    """Discount factor, applied at each step in which the agent acts."""
    lambda_: Fraction = 1.0
    """GAE's lambda. `lambda` is the same key."""
    train_batch_size: Count = 4000
    """Environment steps per iteration, however many runners sample them."""
    minibatch_size: Count | None = 128
    """Agent steps per gradient step of a policy. `null` uses the policy's whole batch."""
    num_epochs: Count = 30
    """Passes over each policy's batch per iteration."""
    shuffle_batch_per_epoch: bool = True
    """Shuffle the batch before each epoch."""
    clip_param: Positive = 0.3
    """How far the probability ratio may move from 1."""
    vf_clip_param: Positive = 10.0
    """Cap on the squared value error of each sample."""
    vf_loss_coeff: Weight = 1.0
    """Weight of the value loss."""
    entropy_coeff: Schedule = 0.0
    """Weight of the entropy bonus, or a schedule."""
    grad_clip: Positive | None = None
    """Cap on the global norm of a policy's gradient."""
    use_kl_loss: bool = True
    """Penalise the KL divergence from the previous policy."""
    kl_coeff: Weight = 0.2
    """Initial weight of the KL penalty."""
    kl_target: Positive = 0.01
    """The KL divergence to aim for when adapting `kl_coeff`."""
    vtrace_clip_rho_threshold: Positive = 1.0
    """Cap on V-trace's importance weights for the value."""
    vtrace_clip_pg_rho_threshold: Positive = 1.0
    """Cap on V-trace's importance weights for the policy."""
    target_network_update_freq: Count = 2
    """Iterations between updates of the target network."""
    tau: Annotated[Fraction, Field(gt=0)] = 1.0
    """How far each update moves the target network towards the trained one."""


class Policy(Section):
    agents: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)], either("a glob or a list of globs")
    ]
    """A glob, or a list of ids and globs. Exactly one policy must match each agent."""
    model: Model = Model()
    """Overrides of `model` for this policy."""
    training: Training = Training()
    """Overrides of `training` for this policy."""
    trainable: bool = True
    """Whether the policy learns."""
    init_from: Text | None = None
    """Start this policy from weights in this run or checkpoint. `trainable: false` freezes them."""
    init_policy: Text | None = None
    """Which policy of `init_from` to start from. Default: the same name, or its only one."""
    fixed: Text | None = None
    """Act with no network: `random`, or `file.py:function` from an observation to an action."""
    observation_space: Arguments | None = None
    """For an external environment, in place of `env.observation_space`."""
    action_space: Arguments | None = None
    """For an external environment, in place of `env.action_space`."""

    @property
    def learns(self) -> bool:
        return self.trainable and self.fixed is None
