"""The dict in which an environment gets its arguments."""

from collections.abc import Iterator
from typing import Any

from harness.runs import sources


class EnvConfig(dict[str, Any]):
    """The config dict, with the attributes of RLlib's EnvContext. It tracks which keys are read."""

    def __init__(self, args: dict[str, Any], runner: int = 0, index: int = 0, runners: int = 0):
        super().__init__(sources.arguments(args))
        self.worker_index, self.vector_index, self.num_workers = runner, index, runners
        self.remote = self.recreated_worker = False
        self.unread = set(args)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.unread.discard(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().setdefault(key, default)

    def __iter__(self) -> Iterator[str]:
        self.unread.clear()
        return super().__iter__()

    def items(self) -> Any:
        self.unread.clear()
        return super().items()
