import pytest


@pytest.fixture
def without_machine_code(monkeypatch):
    """Loops run as tasks, which spares the time of a C compiler."""
    monkeypatch.setenv("CC", "none")
