"""Every setting of the experiment YAML. The docstrings become the schema and the reference."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.config.rllib import RLlib
from harness.config.values import (
    Activation,
    Arguments,
    Auto,
    Count,
    Fraction,
    Lower,
    Natural,
    Number,
    Positive,
    Schedule,
    Seconds,
    Section,
    Text,
    Upper,
    Weight,
    either,
)

Framework = Literal["tensorflow", "torch"]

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
DEFAULT_ITERATIONS = 10


class Env(Section):
    source: Text
    """`file.py:name`, `module:name`, a PettingZoo module, a Gymnasium id, or `airnet`."""
    args: Arguments = {}
    """Passed as one config dict or as keyword arguments, whichever the callable takes."""
    normalize: bool = False
    """Standardise observations by a running mean and deviation, saved with the policy."""


class Model(Section):
    fcnet_hiddens: list[Count] = [256, 256]
    """Widths of the dense layers."""
    fcnet_activation: Activation = "tanh"
    """Activation of the dense layers."""
    conv_filters: Annotated[list[tuple[Count, Count, Count]], Field(min_length=1)] | None = None
    """`[channels, kernel, stride]` for each layer that reads an image. Default: by its size."""
    conv_activation: Activation = "relu"
    """Activation of the convolutional layers."""
    vf_share_layers: bool = False
    """Let the value head share the policy's layers, in place of having a copy of its own."""
    free_log_std: bool = False
    """Learn the spread of Box actions as a bias that does not depend on the observation."""
    use_lstm: bool = False
    """Put an LSTM after the dense layers."""
    lstm_cell_size: Count = 256
    """Width of the LSTM."""
    max_seq_len: Count = 20
    """The most steps that gradients flow back through."""
    lstm_use_prev_action: bool = False
    """Append the agent's previous action to its observation."""
    lstm_use_prev_reward: bool = False
    """Append the reward for that action to its observation."""
    custom: Text | None = None
    """`file.py:Class` or `module:Class`: a TFModelV2 on TensorFlow, an RLModule on PyTorch."""
    custom_model_config: Arguments = {}
    """Arguments for the custom model."""


class Training(Section):
    lr: Schedule = 5e-5
    """Learning rate, or a schedule: `[[environment step, value], ...]`, linear between points."""
    gamma: Fraction = 0.99
    """Discount for each of the agent's own steps."""
    lambda_: Fraction = 1.0
    """GAE's lambda. `lambda` is the same key."""
    train_batch_size: Count = 4000
    """Environment steps an iteration, whatever the plan."""
    minibatch_size: Count | None = 128
    """Rows of one policy in a gradient step; `null` is all of them."""
    num_epochs: Count = 30
    """Passes over each policy's rows in an iteration."""
    shuffle_batch_per_epoch: bool = True
    """Draw the minibatches afresh for each pass."""
    clip_param: Positive = 0.3
    """How far the probability ratio may move from 1."""
    vf_clip_param: Positive = 10.0
    """Cap on a row's squared value error."""
    vf_loss_coeff: Weight = 1.0
    """Weight of the value loss."""
    entropy_coeff: Schedule = 0.0
    """Weight of the entropy bonus, or a schedule."""
    grad_clip: Positive | None = None
    """Cap on the global norm of a policy's gradient."""
    use_kl_loss: bool = True
    """Penalise the KL divergence from the previous policy."""
    kl_coeff: Weight = 0.2
    """Starting weight of that penalty."""
    kl_target: Positive = 0.01
    """The divergence that the weight is adapted towards."""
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


class Resources(Section):
    gpu: Annotated[Literal["auto", "required", "none"], Lower] = "auto"
    """`auto` uses the CPU only on a machine with no GPU. `$HARNESS_GPU` replaces `auto`."""
    gpus_per_trial: Annotated[Auto | Positive, either("auto or a number above 0")] = "auto"
    """A trial's share of one card, from above 0 to 1."""
    env_runners: Annotated[Auto | Natural, either("auto or a whole number from 0 up")] = "auto"
    """Sampling processes of a trial. With 0, the learner's process samples."""
    envs_per_runner: Annotated[Auto | Count, either("auto or a whole number from 1 up")] = "auto"
    """Copies of the environment in each."""
    address: Text | None = None
    """Reserved for joining a Ray cluster; must be `null`."""


class Distribution(Section):
    grid: Annotated[list[Any], Field(min_length=1)] | None = None
    """Try every value."""
    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    """Draw one of the values."""
    uniform: tuple[Number, Number] | None = None
    """Draw from `[low, high]`."""
    loguniform: tuple[Positive, Positive] | None = None
    """Draw from `[low, high]`, evenly in the logarithm."""
    randint: tuple[int, int] | None = None
    """Draw a whole number from `low` up to, but not including, `high`."""

    @model_validator(mode="after")
    def _one_kind(self) -> "Distribution":
        if sum(value is not None for value in self.given().values()) != 1:
            raise ValueError("must hold one of grid, choice, uniform, loguniform and randint")
        bounds = self.uniform or self.loguniform or self.randint
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("must give the lower bound first")
        return self


class Search(Section):
    space: dict[str, Distribution] = {}
    """Any path that `--set` takes, and the values to try for it."""
    samples: Count = 1
    """Draws from the random distributions. Each is crossed with every grid and seed."""
    scheduler: Text | None = None
    """Reserved for ASHA and PBT; must be `null`."""


class Stop(Section):
    iterations: Count | None = None
    """Stop after this many iterations. With no rule at all, 10."""
    env_steps: Count | None = None
    """Stop after this many environment steps."""
    return_: Number | None = Field(None, alias="return")
    """Stop when the mean return reaches this."""
    time: Seconds | None = None
    """Stop after training for this many seconds, or `90s`, `20m`, `2h`, `1d`."""

    @model_validator(mode="before")
    @classmethod
    def _always_ends(cls, value: Any) -> Any:
        if value is None or (isinstance(value, dict) and all(v is None for v in value.values())):
            return {**(value or {}), "iterations": DEFAULT_ITERATIONS}
        return value


class Checkpoint(Section):
    every: Count = 10
    """Iterations between checkpoints. One is also taken when a trial stops."""
    keep: Count = 3
    """How many of the newest to keep."""


class Evaluation(Section):
    every: Count | None = None
    """Iterations between evaluations, which act without exploration. Default: never."""
    episodes: Count = 10
    """Episodes in each."""


def _installed_framework() -> Framework:
    return "torch" if find_spec("torch") and not find_spec("tensorflow") else "tensorflow"


@dataclass(frozen=True)
class PolicySettings:
    """One policy's settings, with the experiment's and the algorithm's filled in."""

    model: Model
    training: Training
    trainable: bool


class Experiment(Section):
    """An experiment, as its YAML gives it."""

    name: Text = "experiment"
    """Names the run directory. Default: the file's name."""
    algorithm: Annotated[Literal["PPO", "APPO"], Upper] = "PPO"
    """APPO samples the next batch while it learns from this one."""
    framework: Annotated[Framework, Lower] = Field(default_factory=_installed_framework)
    """Default: the one that is installed, else `tensorflow`."""
    env: Env
    policies: (
        Annotated[Literal["shared", "per_agent"], Lower]
        | Annotated[dict[Text, Policy], Field(min_length=1)]
    ) = "shared"
    """`shared`, `per_agent`, or a block for each policy by its name."""
    model: Model = Model()
    training: Training = Training()
    sampler: Annotated[Literal["auto", "columnar", "rllib"], Lower] = "auto"
    """`auto` is `columnar` unless a setting needs RLlib's own sampler."""
    resources: Resources = Resources()
    seeds: Annotated[list[Annotated[Natural, Field(lt=2**31)]], Field(min_length=1)] = [0]
    """One trial for each."""
    search: Search = Search()
    stop: Stop = Stop.model_validate({})
    checkpoint: Checkpoint = Checkpoint()
    evaluation: Evaluation = Evaluation()
    rllib: RLlib = RLlib()

    @property
    def blocks(self) -> dict[str, Policy]:
        """The policies that are written out by name."""
        return {} if isinstance(self.policies, str) else self.policies

    @property
    def batch_size(self) -> int:
        return self.settings_of(None).training.train_batch_size

    def settings_of(self, policy: str | None) -> PolicySettings:
        """What takes effect for a policy; for None, what a policy without overrides gets."""
        own = self.blocks.get(policy or "") or Policy(agents="*")
        defaults = APPO_DEFAULTS if self.algorithm == "APPO" else {}
        return PolicySettings(
            model=self.model.model_copy(update=own.model.given()),
            training=Training(**{**defaults, **self.training.given(), **own.training.given()}),
            trainable=own.trainable,
        )
