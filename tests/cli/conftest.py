import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("TOOLWAY_KEY", "TOOLWAY_CONFIG", "TOOLWAY_HOST"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path
