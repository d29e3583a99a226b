"""Converts the spaces that an environment declares, old `gym`'s and RLlib's too, to Gymnasium's."""

from typing import Any

from gymnasium import spaces

from harness.errors import EnvError

# People write 1e10 or the largest float for "no limit"; scaling by that would erase the signal.
UNBOUNDED = 1e9


class SortedDict(spaces.Dict):
    """Its fields are in the order of their names, as a network has them."""

    def __init__(self, fields: dict[Any, spaces.Space[Any]]) -> None:
        super().__init__([(key, fields[key]) for key in sorted(fields, key=str)])
        self.declared = list(fields)
        """The keys in the environment's order, which its masks follow."""


class Repeated(spaces.Space[list[Any]]):
    """A list of up to `max_len` items. Replaces RLlib's class, which takes seconds to import."""

    def __init__(self, child_space: spaces.Space[Any], max_len: int) -> None:
        super().__init__()
        self.child_space = child_space
        self.max_len = max_len

    def sample(self, mask: Any = None, probability: Any = None) -> list[Any]:
        return [self.child_space.sample() for _ in range(self.np_random.integers(self.max_len + 1))]

    def seed(self, seed: int | None = None) -> Any:
        self.child_space.seed(seed)
        return super().seed(seed)

    def contains(self, x: Any) -> bool:
        fits = isinstance(x, list | tuple) and len(x) <= self.max_len
        return fits and all(item in self.child_space for item in x)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Repeated)
            and self.max_len == other.max_len
            and self.child_space == other.child_space
        )

    def __hash__(self) -> int:
        return hash((Repeated, self.max_len))

    def __repr__(self) -> str:
        return f"Repeated({self.child_space}, {self.max_len})"


def canonical(space: Any, field: str) -> spaces.Space[Any]:
    """The same space in Gymnasium's classes. Matching by name avoids importing gym and RLlib."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Repeated" in kinds:
        return Repeated(canonical(space.child_space, f"{field}[]"), int(space.max_len))
    if "Dict" in kinds or isinstance(space, dict):
        children = getattr(space, "spaces", space)
        keys = getattr(space, "declared", children)
        return SortedDict({key: canonical(children[key], f"{field}.{key}") for key in keys})
    if "Tuple" in kinds:
        return spaces.Tuple(canonical(each, f"{field}[{i}]") for i, each in enumerate(space.spaces))
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype, start=getattr(space, "start", None))
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    raise EnvError(
        f"{field} has the space {space!r}, which is not supported. "
        "Use Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple or Repeated."
    )
