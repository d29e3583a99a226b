import pytest

from harness import backends
from harness.inference.loading import LoadedPolicies


@pytest.fixture
def draws_as_then(monkeypatch):
    """Those releases drew the actions of all an evaluation's episodes from one generator."""
    monkeypatch.setattr(LoadedPolicies, "seed_actions", lambda *_: None)
    monkeypatch.setattr(backends, "can_fork", lambda: False)
