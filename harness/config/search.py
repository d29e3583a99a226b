"""The settings of a sweep."""

import math
import random
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from harness.config.types import Count, Lower, Number, Positive, Section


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

    @property
    def options(self) -> list[Any] | None:
        return self.grid or self.choice

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The lowest and highest value that can be drawn."""
        if self.randint:
            return self.randint[0], self.randint[1] - 1
        return self.uniform or self.loguniform

    def draw(self, rng: random.Random) -> Any:
        if self.uniform:
            return rng.uniform(*self.uniform)
        if self.loguniform:
            return math.exp(rng.uniform(*map(math.log, self.loguniform)))
        if self.randint:
            return rng.randrange(*self.randint)
        assert self.options
        return rng.choice(self.options)


class Search(Section):
    space: dict[str, Distribution] = {}
    """Any path that `--set` takes, and the values to try for it."""
    samples: Count = 1
    """Draws from the random distributions. Each is crossed with every grid and seed."""
    searcher: Annotated[Literal["random", "optuna"], Lower] = "random"
    """`optuna` chooses each sample from the scores of earlier trials."""
    scheduler: Annotated[Literal["asha", "pbt"], Lower] | None = None
    """`asha` stops the worse trials early. `pbt` replaces them with mutated copies of the best."""
    every: Count = 5
    """Iterations between PBT's rounds, or before ASHA first stops trials."""
    reduction_factor: Annotated[Number, Field(gt=1)] = 3
    """At each rung, ASHA keeps one trial in this many. The next rung is this many times later."""
