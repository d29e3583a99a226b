"""The dict in which an environment gets its arguments."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from harness.runs.files import sources


class EnvConfig(dict[str, Any]):
    """The config dict, with the attributes of RLlib's EnvContext. It tracks which keys are read."""

    def __init__(self, args: dict[str, Any], runner: int = 0, index: int = 0, runners: int = 0):
        super().__init__(sources.arguments(args))
        self.worker_index, self.vector_index, self.num_workers = runner, index, runners
        self.remote = self.recreated_worker = False
        self.unread = set(args)
        self.copied: set[str] = set()
        """The keys that were taken with all the others, so that their use cannot be seen."""
        self.taken: set[str] = set()
        """The keys whose values it has given, in whatever way."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "EnvConfig":
        twin = self.__copy__()
        dict.update(twin, copy.deepcopy(dict(dict.items(self)), memo))
        return twin

    def __copy__(self) -> "EnvConfig":
        """What is read from a copy counts too."""
        twin = EnvConfig({})
        dict.update(twin, dict.items(self))
        vars(twin).update(vars(self))
        return twin

    def note_copied(self, keys: Iterable[str]) -> None:
        self.copied |= self.unread.intersection(keys)
        self.unread -= self.copied

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self.unread.discard(key)
        self.taken.add(key)
        return value

    def __contains__(self, key: Any) -> bool:
        self.unread.discard(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.get(key)
        return super().setdefault(key, default)

    # With its own __iter__, Python copies a dict through keys() and __getitem__.
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        self.note_copied(self.unread)
        return super().keys()

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()
