"""The settings of policies: their networks, and how they learn."""

import math
from typing import Annotated, Literal

from pydantic import Field

from harness.config.presets import default
from harness.config.types import (
    Activation,
    Arguments,
    Auto,
    Count,
    Fraction,
    Globs,
    Lower,
    Natural,
    Positive,
    Schedule,
    Section,
    Text,
    Weight,
    either,
)

NOT_IN_RLLIB = frozenset(
    {
        "custom",
        "custom_inputs",
        "encoder",
        "attention_size",
        "neighbour_action",
        "critic",
        "rnn",
        "layer_norm",
        "init",
    }
)
"""The settings of `Model` that RLlib's model config has no key for."""

AUTO_LAMBDA = 0.9
ANCHOR_ITERATIONS = 5
"""With no `anchor_coeff`, `gamma: auto` keeps an anchor of this age to compare with."""
FractionOrAuto = Annotated[Fraction | Auto, either("a number from 0 to 1, or auto")]


class Model(Section):
    fcnet_hiddens: list[Count] = default("model.fcnet_hiddens")
    """Widths of the dense layers."""
    fcnet_activation: Activation = default("model.fcnet_activation")
    """Activation of the dense layers."""
    layer_norm: bool = False
    """Normalise the outputs of each dense layer, before its activation."""
    init: Annotated[Literal["normc", "orthogonal"], Lower] = default("model.init")
    """How the initial weights are drawn. `normc` is RLlib's way."""
    conv_filters: Annotated[list[tuple[Count, Count, Count]], Field(min_length=1)] | None = None
    """`[channels, kernel, stride]` for each convolution. Default: chosen from the image's size.
    A board with a side under 8 gets convolutions only if this is set."""
    conv_activation: Activation = "relu"
    """Activation of the convolutional layers."""
    vf_share_layers: bool = False
    """Let the value head share the policy's layers, instead of having separate ones."""
    free_log_std: bool = default("model.free_log_std")
    """Learn the log standard deviation of Box actions independently of the observation."""
    rnn: Annotated[Literal["lstm", "gru"] | None, Lower] = None
    """Put this recurrent layer after the dense layers. `use_lstm: true` is read as `rnn: lstm`."""
    lstm_cell_size: Count = default("model.lstm_cell_size")
    """Width of the LSTM or GRU."""
    max_seq_len: Count = default("model.max_seq_len")
    """The longest sequence that a recurrent model backpropagates through."""
    lstm_use_prev_action: bool = False
    """Append the agent's previous action to its observation."""
    lstm_use_prev_reward: bool = False
    """Append the reward for the agent's previous action to its observation."""
    encoder: Annotated[Literal["flat", "attention", "auto"], Lower] = default("model.encoder")
    """`attention` reads each `Repeated` list as a set, whatever its order and padding. `auto` is
    `attention` where there is such a list and the built-in network can find it."""
    attention_size: Count = 32
    """Width of the embedding of each item of a `Repeated` list."""
    neighbour_action: Annotated[
        Annotated[Literal["auto", "none"], Lower] | Natural, either("auto, none or a whole number")
    ] = "auto"
    """The discrete action that picks a `Repeated` list's first item. `auto` infers 0 or 1 from the
    sizes of the action and the list."""
    critic: Annotated[Literal["own", "central"], Lower] = "own"
    """`central` also gives the value function the environment's `state()`, or if it has none, the
    other agents' observations."""
    custom: Text | None = None
    """`file.py:Class` or `module:Class`: a TFModelV2 on TensorFlow, an RLModule on PyTorch."""
    custom_model_config: Arguments = {}
    """Arguments for the custom model."""
    custom_inputs: Annotated[Literal["encoded", "raw"], Lower] = "encoded"
    """`raw` gives the custom model the environment's own spaces and values, as RLlib does."""

    @property
    def is_raw(self) -> bool:
        return bool(self.custom) and self.custom_inputs == "raw"

    @property
    def attends(self) -> bool:
        """Whether it reads the observation's lists, if there are any, by attention."""
        return self.encoder != "flat" and not self.custom


class Training(Section):
    lr: Schedule = default("training.lr")
    """Learning rate, or a schedule: `[[environment step, value], ...]`, linear between points."""
    anneal_lr: bool = default("training.anneal_lr")
    """Lower the learning rate linearly, to reach 0 at `stop`'s iterations, steps or time."""
    gamma: FractionOrAuto = default("training.gamma")
    """Discount factor, applied at each step in which the agent acts. With `auto`, the run finds
    [its own horizon](learning.md#the-horizon)."""
    lambda_: FractionOrAuto = default("training.lambda_")
    """GAE's lambda. `lambda` is the same key. `auto` is 0.9, unless `gamma: auto` finds
    a reason for another. APPO reads it only with `gamma: auto`."""
    train_batch_size: Count = default("training.train_batch_size")
    """Environment steps per iteration, however many runners sample them."""
    minibatch_size: Count | None = 128
    """Agent steps per gradient step of a policy, or `null` for its whole batch. Default: not used,
    but with `num_minibatches: null` it is 128, and for APPO `null`."""
    num_minibatches: Count | None = default("training.num_minibatches")
    """Gradient steps per epoch, in place of `minibatch_size`, however many agents there are."""
    num_epochs: Count = default("training.num_epochs")
    """Passes over each policy's batch per iteration."""
    recompute_advantages: bool = default("training.recompute_advantages")
    """Estimate the advantages and value targets again before each epoch, with the newest critic."""
    target_kl: Positive | None = default("training.target_kl")
    """Skip an iteration's remaining epochs once an epoch's mean `approx_kl` is above this."""
    shuffle_batch_per_epoch: bool = True
    """Shuffle the batch before each epoch."""
    clip_param: Positive = default("training.clip_param")
    """How far the probability ratio may move from 1."""
    vf_clip_param: Positive | None = default("training.vf_clip_param")
    """Cap on the squared value error of each sample. `null` is no cap."""
    normalize_values: bool = default("training.normalize_values")
    """Train the critic on value targets standardised by a running mean and standard deviation."""
    normalize_rewards: bool = False
    """Divide rewards by a running standard deviation of the discounted return, for learning."""
    vf_loss_coeff: Weight = default("training.vf_loss_coeff")
    """Weight of the value loss."""
    entropy_coeff: Schedule = default("training.entropy_coeff")
    """Weight of the entropy bonus, or a schedule."""
    grad_clip: Positive | None = default("training.grad_clip")
    """Cap on the global norm of a policy's gradient."""
    use_kl_loss: bool = default("training.use_kl_loss")
    """Penalise the KL divergence from the previous policy."""
    kl_coeff: Weight = 0.2
    """Initial weight of the KL penalty."""
    kl_target: Positive = 0.01
    """The KL divergence to aim for when adapting `kl_coeff`."""
    anchor_coeff: Weight = 0.0
    """Weight of the KL divergence from the anchor, a moving average of the earlier weights."""
    anchor_iterations: Count = ANCHOR_ITERATIONS
    """With `anchor_coeff`, about how many iterations the anchor averages over."""
    precision: Annotated[Literal["float32", "bfloat16"], Lower] = "float32"
    """Of the learner's hidden layers. Weights, outputs and the loss stay in float32."""
    vtrace_clip_rho_threshold: Positive = 1.0
    """Cap on V-trace's importance weights for the value."""
    vtrace_clip_pg_rho_threshold: Positive = 1.0
    """Cap on V-trace's importance weights for the policy."""
    target_network_update_freq: Count = 2
    """Iterations between updates of the target network."""
    tau: Annotated[Fraction, Field(gt=0)] = 1.0
    """How far each update moves the target network towards the trained one."""

    def longest_discount(self, algorithm: str, found: float = 1.0) -> tuple[float, float]:
        """The critic's gamma and lambda, if `gamma: auto` has `found` that."""
        gamma = found if self.gamma == "auto" else self.gamma
        if algorithm == "APPO" and self.gamma != "auto":
            return gamma, 1.0  # Plain V-trace, which is too noisy for the horizons of `auto`.
        return gamma, AUTO_LAMBDA if self.lambda_ == "auto" else self.lambda_

    def minibatch_count(self, rows: int) -> int:
        """The gradient steps of an epoch over so many rows."""
        return min(
            rows, self.num_minibatches or math.ceil(rows / (self.minibatch_size or rows or 1))
        )


class Policy(Section):
    agents: Globs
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
    """In place of `env.observation_space`, for this policy's agents."""
    action_space: Arguments | None = None
    """In place of `env.action_space`, for this policy's agents."""

    @property
    def learns(self) -> bool:
        return self.trainable and self.fixed is None
