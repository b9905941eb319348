import pytest

from gateway.telemetry.logs import configure_logs


@pytest.fixture(autouse=True)
def own_log_settings():
    """They belong to the process, so no test may leave its own behind."""
    configure_logs("info", "json")
    yield
    configure_logs("info", "json")
