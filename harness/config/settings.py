"""The experiment YAML. The docstrings of settings become the schema and the reference."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from harness.config import presets
from harness.config.policy import Model, Policy, Training
from harness.config.rllib import RLlib
from harness.config.score import Curriculum, Mode, ScoreSetting, episode_metric, info_key
from harness.config.search import Distribution, Search
from harness.config.self_play import SelfPlay
from harness.config.types import (
    Arguments,
    Auto,
    Count,
    EmptyIfNull,
    Fraction,
    Lower,
    Natural,
    Number,
    Positive,
    Seconds,
    Section,
    Text,
    Texts,
    Upper,
    either,
)
from harness.usercode import is_installed

Framework = Literal["tensorflow", "torch"]

MAX_FRAME_STACK = 256
MASK_KEY = "action_mask"
_AutoOrFlag = Annotated[Auto | bool, either("auto, true or false")]


class Wrapper(Section):
    source: Text
    """`file.py:name` or `module:name`: a class or function that takes the environment first."""
    args: Arguments = {}
    """Its keyword arguments."""


_Named = BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)


class Env(Section):
    source: Text
    """`file.py:name`, `module:name`, a PettingZoo module, a Gymnasium id, `airnet`, `external`."""
    args: Arguments = {}
    """Passed as one config dict or as keyword arguments, whichever the callable takes."""
    randomize: Annotated[dict[Text, Distribution], EmptyIfNull] = {}
    """Arguments to draw afresh for each episode, by their dotted names. Any kind but `grid`."""
    wrappers: Annotated[list[Annotated[Wrapper, _Named]], BeforeValidator(lambda v: v or [])] = []
    """Applied to the environment in turn. One with no arguments may be written as its `source`."""
    frame_stack: Annotated[Count, Field(le=MAX_FRAME_STACK)] = 1
    """Give the network this many of an agent's latest observations."""
    one_per_process: bool = False
    """Never have two copies alive in one process, as libsumo and its like require."""
    batched: _AutoOrFlag = "auto"
    """Whether one object steps many worlds, as a Gymnasium VectorEnv or `vmas` does. `true` makes
    a Gymnasium id with `make_vec`."""
    autoreset: Annotated[Literal["auto", "next_step", "same_step", "disabled"], Lower] = "auto"
    """When a batched environment begins a world's next episode. `auto` finds out by stepping."""
    normalize: bool = presets.default("env.normalize")
    """Standardise observations by a running mean and standard deviation, saved with the policy."""
    # Not a setting. Stored weights bring `always`, if that is the encoding that they learned on.
    scale_bounds: SkipJsonSchema[Annotated[Literal["always", "auto"], Lower]] = "auto"
    agent_id: bool = False
    """Append a one-hot of the agent's id to its observation. The ids must be a closed set."""
    team_reward: Annotated[Literal["sum", "mean"] | None, Lower] = None
    """Every agent learns from the sum or the mean of the trainable policies' rewards. Reported
    returns do not change."""
    time_limit: Annotated[Literal["bootstrap", "terminal"], Lower] = "bootstrap"
    """What follows a truncation: the critic's estimate of the rest, or no more reward."""
    global_state: Annotated[Literal["auto", "observations", "mean"], Lower] = "auto"
    """What a central critic gets. `auto`: `state()`, or else as `observations`: a fixed team's side
    by side, or the mean of each policy's agents'. `mean`: that mean, unless an environment that is
    not batched has `state()`."""
    action_mask: Annotated[
        Auto | bool | Text,
        Field(union_mode="left_to_right"),
        either("auto, true, false or the mask's key"),
    ] = "auto"
    """`auto` applies any mask that it finds under a usual name, `true` insists on finding one, and
    `false` applies none. A dotted key names a mask that is elsewhere."""
    action_scale: Annotated[
        Annotated[Literal["auto", "bounds"], Lower] | Positive,
        either("auto, bounds or a number above 0"),
    ] = "auto"
    """The size of a typical action in a `Box` with no limits, or with limits of 1e9 and more
    that may mean none. `bounds` takes such limits as real. `auto` finds out by stepping."""
    # Not a setting. A stored run brings it, if it was trained without the refusals and the scaling
    # that this switches off.
    is_lenient: SkipJsonSchema[bool] = Field(False, exclude_if=lambda value: not value)
    observation_space: Arguments | None = None
    """In place of the environment's own, if it has none. Such as `{box: {shape: [4]}}`."""
    action_space: Arguments | None = None
    """Likewise, such as `{discrete: 2}`."""

    @property
    def requires_mask(self) -> bool:
        return self.action_mask not in ("auto", False)

    @property
    def mask_key(self) -> str:
        is_key = isinstance(self.action_mask, str) and self.requires_mask
        return str(self.action_mask) if is_key else MASK_KEY

    @property
    def is_external(self) -> bool:
        return self.source == "external"

    @property
    def scales_wide_bounds(self) -> bool:
        """Before standardising, that would only round small differences away."""
        return self.scale_bounds == "always" or not self.normalize


class Resources(Section):
    gpu: Annotated[Literal["auto", "required", "none"], Lower] = "auto"
    """`auto` uses the CPU only on a machine with no GPU. `$HARNESS_GPU` replaces `auto`."""
    gpus_per_trial: Annotated[Auto | Positive, either("auto or a number above 0")] = "auto"
    """A trial's share of one GPU, from above 0 to 1."""
    env_runners: Annotated[Auto | Natural, either("auto or a whole number from 0 up")] = "auto"
    """Sampling processes of a trial, up to its cores. With 0, the learner's process samples."""
    envs_per_runner: Annotated[Auto | Count, either("auto or a whole number from 1 up")] = "auto"
    """Copies of the environment in each runner."""
    sample_ahead: Annotated[Auto | Fraction, either("auto or a share from 0 to 1")] = "auto"
    """The share of the next batch that runners sample while the learner learns. With 0, a batch
    has only the newest policy's actions, and a seed always repeats."""
    learner_threads: Annotated[Auto | Count, either("auto or a whole number from 1 up")] = "auto"
    """The most CPU threads of a learner. `auto`: `$OMP_NUM_THREADS`, or its cores up to 8."""
    act_on: Annotated[Literal["auto", "cpu", "gpu"], Lower] = "auto"
    """Where networks choose actions. `auto`: the GPU for convolutions, attention or thousands of
    rows a step, if it has room."""
    fast_paths: bool = True
    """`false` has each policy act and learn by itself in its framework, on float32 rows."""
    address: Text | None = None
    """`host:port` of a Ray cluster that this machine is a node of. Default: start a private one."""


class Stop(Section):
    iterations: Count | None = None
    """Stop after this many iterations. Default: 100, if no other rule is set."""
    env_steps: Count | None = None
    """Stop after this many environment steps."""
    return_: Number | None = Field(None, alias="return")
    """Stop when the trainable policies' mean return is confirmed to have reached this."""
    score: Number | None = None
    """Stop once it is confirmed that the score has reached this, in the direction of its mode."""
    time: Seconds | None = None
    """Train for at most this long, not counting suspensions: seconds, or `20m`, `2h`, `1d`."""

    @model_validator(mode="before")
    @classmethod
    def _always_ends(cls, value: Any) -> Any:
        if value is None or (isinstance(value, dict) and all(v is None for v in value.values())):
            return {**(value or {}), "iterations": presets.default("stop.iterations")}
        return value

    def share_done(self, iterations: int, env_steps: int, seconds: float) -> float:
        """How near the nearest of the rules that are sure to be met is, from 0 to 1."""
        pairs = (iterations, self.iterations), (env_steps, self.env_steps), (seconds, self.time)
        return min(1.0, max((done / limit for done, limit in pairs if limit), default=0.0))

    @property
    def has_budget(self) -> bool:
        return bool(self.iterations or self.env_steps or self.time)


class Checkpoint(Section):
    every: Count = 10
    """Iterations between checkpoints. One is also taken when a trial stops."""
    every_time: Seconds | None = 300
    """Also take one when this long has passed since a trial's last: seconds, `5m` or `null`."""
    keep: Annotated[
        Annotated[Literal["all"], Lower] | Count, either("all or a whole number from 1 up")
    ] = 3
    """How many of the newest checkpoints to keep, or `all`. The best is kept too."""


class Recovery(Section):
    restarts: Natural = 3
    """How many failures a trial recovers from: of its runners within 20 iterations, and of its own
    process."""


class Evaluation(Section):
    every: Count | None = None
    """Iterations between evaluations during training. Default: never."""
    episodes: Count = 10
    """Episodes in each of those."""
    final_episodes: Annotated[Auto | Natural, either("auto or a whole number from 0 up")] = "auto"
    """Episodes in each round of the final evaluation, or 0 for none. `auto`: what time allows."""
    explore: _AutoOrFlag = presets.default("evaluation.explore")
    """Whether the trained policy samples its actions, or takes the likeliest. `auto` samples,
    unless the final evaluation finds greedy actions better."""
    args: Arguments = {}
    """Merged over training's `env.args` in every evaluation."""


class Wandb(Section):
    project: Text | None = None
    """Default: the experiment's name."""
    entity: Text | None = None
    """The W&B user or team. Default: yours."""
    mode: Annotated[Literal["online", "offline"], Lower] = "online"
    """`offline` only writes files, for `wandb sync`."""


class Mlflow(Section):
    uri: Text | None = None
    """The tracking address. Default: `$MLFLOW_TRACKING_URI`, or else `mlflow.db` in the run."""
    experiment: Text | None = None
    """Default: the experiment's name."""


_Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


class Tracking(Section):
    wandb: Annotated[Wandb | None, _Switch] = None
    """`true`, or a block, to log to Weights & Biases."""
    mlflow: Annotated[Mlflow | None, _Switch] = None
    """`true`, or a block, to log to MLflow."""


class Server(Section):
    host: Text = "127.0.0.1"
    """Where clients connect. Any address but loopback needs a token in `$HARNESS_TOKEN`."""
    port: Annotated[Count, Field(lt=2**16)] = 9900
    """The port that clients connect to."""
    max_episodes: Count = 1000
    """The most episodes that may be open at once."""
    episode_timeout: Seconds = 60
    """An episode with no request for this long is truncated."""


class Report(Section):
    play: bool = True
    """At the end of a run, play a random policy and record a video of the best, for the report."""


def _tags(value: Any) -> Any:
    tags = value if isinstance(value, list | tuple | dict) else [] if value is None else [value]
    if numbers := [each for each in tags if isinstance(each, float)]:
        raise ValueError(f"put {numbers[0]} in quotes: as a number, 1.10 would become 1.1")
    return tags


def _named_baselines(value: Any) -> Any:
    if isinstance(value, str | list):
        raise ValueError("must give each one a name, as in baselines: {rule: my_env.py:heuristic}")
    if isinstance(value, dict):
        return {name: each for name, each in value.items() if each is not None}
    return {} if value is None else value


_Baseline = Annotated[
    Text | dict[Text, Text], either("a script, a run, or a block with a script for each policy")
]


def installed_framework() -> Framework:
    return "torch" if is_installed("torch") and not is_installed("tensorflow") else "tensorflow"


@dataclass(frozen=True)
class PolicySettings:
    """One policy's settings, merged over the experiment's and the algorithm's defaults."""

    model: Model
    training: Training
    trainable: bool


_NO_OVERRIDES = Policy(agents="*")


class Experiment(Section):
    """An experiment, as its YAML gives it."""

    name: Text = "experiment"
    """Names the run directory. Default: the file's name."""
    tags: Annotated[list[Text], BeforeValidator(_tags)] = []
    """Labels to find the run by in `harness ls`. One may be written without the brackets."""
    notes: Annotated[Text | None, BeforeValidator(lambda v: None if v == "" else v)] = None
    """Free text, kept with the run."""
    preset: Annotated[Literal["standard", "mappo", "selfplay", "rllib"], Lower] = "standard"
    """The settings that this file is merged over."""
    algorithm: Annotated[Literal["PPO", "APPO"], Upper] = "PPO"
    """APPO samples the next batch while it learns from this one."""
    framework: Annotated[Framework, Lower] = Field(default_factory=installed_framework)
    """Default: the one that is installed, else `tensorflow`."""
    env: Env
    include: Texts = []
    """Files, folders or globs to keep with the run, which it cannot see being read. Relative to
    this file."""
    policies: (
        Annotated[Literal["shared", "per_agent"], Lower]
        | Annotated[dict[Text, Policy], Field(min_length=1)]
    ) = "shared"
    """`shared`, `per_agent`, or a block for each policy by its name."""
    model: Model = Model()
    training: Training = Training()
    curriculum: Curriculum | None = None
    self_play: Annotated[SelfPlay | None, _Switch] = None
    """`true`, or a block, to train against a pool of the run's own snapshots."""
    init_from: Text | None = None
    """Start each policy from the weights of the same name in this run or checkpoint."""
    sampler: Annotated[Literal["auto", "columnar", "rllib"], Lower] = "auto"
    """`auto` is `columnar` unless a setting needs RLlib's own sampler."""
    resources: Resources = Resources()
    seeds: Annotated[list[Annotated[Natural, Field(lt=2**31)]], Field(min_length=1)] = [0]
    """Random seeds. Each gets a trial of its own."""
    search: Search = Search()
    score: ScoreSetting | None = None
    """The metric that picks the best checkpoint and ranks trials: its name, or a block. Default:
    the trainable policies' part of the return, or with self-play the rating."""
    baselines: Annotated[dict[Text, _Baseline], BeforeValidator(_named_baselines)] = {}
    """What the policy is compared with, by name: `file.py:function`, a run, or a block with one for
    each trainable policy."""
    stop: Stop = Stop.model_validate({})
    checkpoint: Checkpoint = Checkpoint()
    evaluation: Evaluation = Evaluation()
    recovery: Recovery = Recovery()
    tracking: Tracking = Tracking()
    report: Report = Report()
    server: Server = Server()
    rllib: RLlib = RLlib()

    @property
    def blocks(self) -> dict[str, Policy]:
        """The named blocks under `policies`. Empty for `shared` and `per_agent`."""
        return {} if isinstance(self.policies, str) else self.policies

    @property
    def batch_size(self) -> int:
        return self.settings_of(None).training.train_batch_size

    @property
    def score_metric(self) -> str | None:
        return self.score.metric if self.score else None

    @property
    def score_mode(self) -> Mode:
        return self.score.mode if self.score else "max"

    @property
    def episode_score(self) -> str | None:
        """What fresh episodes call the metric that `score` names. None if there is none, or they
        cannot measure it. In self-play they measure the default score alone."""
        return episode_metric(self.score.metric) if self.score and not self.self_play else None

    @property
    def scored_infos(self) -> set[str]:
        """The keys in the infos that `score` and the curriculum name."""
        named = (each.metric for each in (self.score, self.curriculum) if each)
        return set(filter(None, map(info_key, named)))

    @property
    def stage_count(self) -> int:
        return len(self.curriculum.stages) if self.curriculum else 1

    @property
    def has_custom_model(self) -> bool:
        return any(self.settings_of(name).model.custom for name in self.blocks or [None])

    def learns(self, policy: str) -> bool:
        return (self.blocks.get(policy) or _NO_OVERRIDES).learns

    def greedy(self, policies: Iterable[str]) -> list[str]:
        """Those that `evaluation.explore` makes greedy. A frozen one samples, as in training."""
        return list(filter(self.learns, policies)) if self.evaluation.explore is False else []

    def origin_of(self, policy: str) -> str | None:
        """The run or checkpoint that a policy starts from, if any."""
        own = self.blocks.get(policy) or _NO_OVERRIDES
        return None if own.fixed else own.init_from or self.init_from

    def is_frozen(self, policy: str) -> bool:
        """Whether a policy is loaded from another run and not trained further."""
        return bool(self.origin_of(policy)) and not self.settings_of(policy).trainable

    def settings_of(self, policy: str | None) -> PolicySettings:
        """A policy's effective settings. With None, those of a policy that overrides nothing."""
        own = self.blocks.get(policy or "") or _NO_OVERRIDES
        defaults = presets.training_for(self.preset, self.algorithm)
        model, training = own.model.given(), own.training.given()
        # Where two settings say the same thing, a policy's own replaces both of the experiment's.
        if "minibatch_size" in training:
            training.setdefault("num_minibatches", None)
        return PolicySettings(
            model=self.model.model_copy(update=model),
            training=Training(**{**defaults, **self.training.given(), **training}),
            trainable=own.learns,
        )
