"""The settings of self-play."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.config.types import Count, Fraction, Globs, Section, Texts

RANDOM = "random"
MAX_POOL = 200


class SelfPlay(Section):
    sides: Annotated[list[Globs], Field(min_length=2, max_length=2)] | None = None
    """Each side's agents, as a glob or a list. Default: the two agents, or the two policies."""
    snapshot_every: Count = 10
    """Iterations between snapshots of the weights."""
    pool: Annotated[Count, Field(le=MAX_POOL)] = 20
    """The most snapshots that are kept as opponents."""
    latest: Fraction = 0.5
    """The share of games against the current weights."""
    opponents: Texts = [RANDOM]
    """Fixed opponents, as `file.py:function`. `random` always plays, as it anchors the ratings."""

    @property
    def fixed_opponents(self) -> dict[str, str]:
        """Each one's reference by its name in the results, which has no folder. Random is first."""
        scripts = (each for each in self.opponents if each.lower() != RANDOM)
        return {RANDOM: RANDOM} | {Path(each).name: each for each in scripts}
