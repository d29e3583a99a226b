"""The settings that name a metric: the score, and the curriculum."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.config.types import Arguments, Count, Lower, Number, Section, Text

Mode = Literal["max", "min"]
_OF_EPISODES = re.compile(r"score|episode_len_mean|info/.+|(policies/[^/]+/)?return_mean")


def sign_of(mode: Mode) -> int:
    return -1 if mode == "min" else 1


def info_key(metric: str) -> str | None:
    """The key in the infos that a metric is the mean of, if it is one."""
    kind, _, key = metric.removeprefix("evaluation/").partition("/")
    return key if kind == "info" else None


def episode_metric(name: str) -> str | None:
    """What a metric is called in an EpisodeSet. None if playing episodes cannot measure it."""
    name = "score" if name == "default_score" else name.removeprefix("evaluation/")
    return name if _OF_EPISODES.fullmatch(name) else None


class ScoreSetting(Section):
    metric: Text
    """A number in an iteration's result, such as `info/success` or `evaluation/score`."""
    mode: Annotated[Mode, Lower] = "max"
    """With `min`, lower is better."""

    @model_validator(mode="before")
    @classmethod
    def _name_is_enough(cls, value: Any) -> Any:
        return {"metric": value} if isinstance(value, str) else value

    @property
    def is_evaluated(self) -> bool:
        """Whether only an evaluation measures it."""
        return self.metric.startswith("evaluation/")

    @property
    def info_key(self) -> str | None:
        return info_key(self.metric)


class Stage(Section):
    args: Arguments = {}
    """Merged over `env.args` during this stage."""
    until: Number | None = None
    """Move on when the metric reaches this. The last stage has none."""


class Curriculum(Section):
    stages: Annotated[list[Stage], Field(min_length=1)]
    """The stages in order. They are numbered from 0."""
    metric: Text = "score"
    """A metric of the iteration, such as `info/success`, `evaluation/score` or `env_steps`."""
    mode: Annotated[Mode, Lower] = "max"
    """With `min`, the metric must fall to `until`. Unless this is given, `score` keeps its mode."""
    min_episodes: Count = 1
    """How many episodes a stage must have finished before it can be passed."""

    def mode_with(self, score_mode: Mode) -> Mode:
        follows_score = self.metric == "score" and "mode" not in self.model_fields_set
        return score_mode if follows_score else self.mode
