"""An iteration's result. As a dict, it is a line of result.json, and what RLlib's callbacks get."""

import math
from typing import Any, NotRequired

from pydantic import BaseModel, ConfigDict, StrictFloat, StrictInt, with_config
from typing_extensions import TypedDict

from harness.config.document import leaves
from harness.config.score import Mode
from harness.runs import atomic
from harness.runs.score import Score

ENOUGH_EPISODES = 100
"""An iteration with fewer is reported together with the newest of the one before."""
SPARSE = 0.1
"""Rewards are sparse if a smaller share of the rows has one."""
_OPEN = ConfigDict(extra="allow")
_ALWAYS_WRITTEN = ("return_mean", "score")


@with_config(_OPEN)
class _Policy(TypedDict, total=False):
    rows: StrictInt
    return_mean: StrictFloat | None


@with_config(_OPEN)
class Seconds(TypedDict):
    sampling: StrictFloat
    learning: StrictFloat
    environment: StrictFloat
    runner: NotRequired[StrictFloat]
    total: StrictFloat


@with_config(_OPEN)
class _Evaluation(TypedDict, total=False):
    return_mean: StrictFloat | None
    score: StrictFloat | None
    score_sem: StrictFloat


@with_config(_OPEN)
class _SelfPlay(TypedDict, total=False):
    rating: StrictFloat
    rating_low: StrictFloat
    rating_high: StrictFloat
    opponents: dict[str, dict[str, StrictInt | StrictFloat]]


class PlottedResult(BaseModel):
    """The part that a report needs. Callbacks and Tune add keys of their own."""

    model_config = _OPEN

    env_steps: StrictInt
    return_mean: StrictFloat | None
    policies: dict[str, _Policy]
    seconds: Seconds
    evaluation: _Evaluation | None = None
    curriculum_stage: StrictInt = 0
    self_play: _SelfPlay | None = None


class Result(PlottedResult):
    iterations: StrictInt
    agent_steps: StrictInt
    agent_steps_trained: StrictInt
    episodes: StrictInt
    uncredited_rewards: StrictInt
    learner_device: str
    info: dict[str, Any] = {}

    score: StrictFloat | None = None
    score_sem: StrictFloat | None = None
    score_count: StrictInt | None = None
    """For an info, how many values the score is the mean of."""
    score_age: StrictInt | None = None
    """How many iterations ago the score was measured, if not in this one."""
    score_span: StrictInt = 1
    """Over how many iterations the score's episodes were played."""
    score_metric: str | None = None
    score_mode: Mode = "max"
    default_score: StrictFloat | None = None
    default_score_sem: StrictFloat | None = None
    """With a `score_metric`, these two are what the score would be without it."""
    common_score: StrictFloat | None = None

    curriculum_stages: StrictInt = 1
    curriculum_stage_passed: bool = False
    reached: dict[str, StrictFloat] = {}
    """The `score`, `return` or `time` of `stop` that the trial has met, with its value."""
    progress: StrictFloat = 0.0
    done: bool = False

    warnings: list[str] = []
    faults: StrictInt = 0
    fault: str | None = None
    """The cause of the last of them."""
    runners_overtake: bool = False
    """Whether runners have begun to sample the shares of slower ones."""
    cpu: dict[str, StrictFloat] = {}
    gpu: dict[str, StrictFloat] = {}
    config: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, row: dict[str, Any], where: str = "An iteration's result") -> "Result":
        return atomic.checked(row, cls, where)

    def row(self) -> dict[str, Any]:
        """Without the fields that do not apply to this trial."""
        unused = type(self).model_fields.keys() - self.model_fields_set
        unused |= {k for k, v in vars(self).items() if v is None and k not in _ALWAYS_WRITTEN}
        return {key: value for key, value in self if key not in unused}

    def value(self, metric: str) -> float | None:
        """A finite number by its name, which has `/` between levels."""
        return _finite_at(dict(self), metric)

    def metrics(self) -> list[str]:
        """The names of the finite numbers."""
        values = leaves(self.row(), sep="/")
        return [name for name, v in values if not isinstance(v, str) and _finite(v) is not None]

    @property
    def has_new_score(self) -> bool:
        return self.score is not None and self.score_age is None

    @property
    def stages_left(self) -> int:
        return self.curriculum_stages - 1 - self.curriculum_stage

    @property
    def unnamed_score(self) -> tuple[float | None, float | None]:
        """The trainable policies' return, or with self-play the rating, and its standard error."""
        if self.score_metric:
            return self.default_score, self.default_score_sem
        return self.score, self.score_sem

    @property
    def standing(self) -> Score:
        """Among the run's trials. A rating holds only within one, so the common score stands in."""
        is_rating = self.self_play is not None and not self.score_metric
        value = self.common_score if is_rating else self.score
        return Score(value, self.score_mode, stages_left=self.stages_left)


def _finite_at(tree: Any, name: str) -> float | None:
    """A key may hold slashes of its own, as that of a nested info does."""
    if not isinstance(tree, dict):
        return None
    if name not in tree:
        first, _, rest = name.partition("/")
        return _finite_at(tree.get(first), rest)
    return _finite(tree[name])


def _finite(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None
