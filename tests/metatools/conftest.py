import pytest

from tests.metatools.rig import rigged


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A gateway in front of the mock's usual tools, shared by a module's tests."""
    with rigged(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest.fixture(autouse=True)
def _forget_earlier_calls(request):
    if "rig" in request.fixturenames:
        request.getfixturevalue("rig").mock.received.clear()
