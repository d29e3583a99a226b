"""The setting that names the metric by which checkpoints and trials are compared."""

from typing import Annotated, Any, Literal

from pydantic import model_validator

from harness.config.types import Lower, Section, Text

Mode = Literal["max", "min"]


class Score(Section):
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
