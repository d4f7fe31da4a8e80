import pytest

from tests.support.forking import ForkedRank
from warmturn.ranks import processes


@pytest.fixture(autouse=True)
def _forked_workers(monkeypatch):
    """Servers that a test starts still make their workers as they do for a user."""
    monkeypatch.setattr(processes, "start_process", ForkedRank)
