import json

import pytest

from gateway.telemetry import redaction
from gateway.telemetry.logs import configure_logs, flush_logs


@pytest.fixture(autouse=True)
def own_secrets_and_log_settings(monkeypatch):
    """Both belong to the process, so no test may leave its own behind."""
    for name, empty in [("_lasting", set()), ("_temporary", {}), ("_known", ())]:
        monkeypatch.setattr(redaction, name, empty)
    configure_logs("info", "json")
    yield
    configure_logs("info", "json")


@pytest.fixture
def logged(capfd):
    """`logged()` is the text of the log since it was last asked."""

    def read():
        flush_logs()
        return capfd.readouterr().err

    return read


@pytest.fixture
def events(logged):
    """`events(name)` are the new events of that name. Every line must be JSON."""
    return lambda name: [each for each in map(json.loads, logged().splitlines()) if each["event"] == name]
