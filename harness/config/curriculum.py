"""The settings of a curriculum."""

from typing import Annotated

from pydantic import Field

from harness.config.score import Mode
from harness.config.types import Arguments, Count, Lower, Number, Section, Text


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
