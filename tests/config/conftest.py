import textwrap

import pytest

from gateway.config import ConfigError, load_config


@pytest.fixture
def load(tmp_path):
    """Loads text or bytes as config.yaml, with keyword arguments as the whole environment."""

    def load(content, *, flags=None, **environ):
        path = tmp_path / "config.yaml"
        is_text = isinstance(content, str)
        path.write_bytes(textwrap.dedent(content).removeprefix("\n").encode() if is_text else content)
        return load_config(path, environ=environ, **flags or {})

    return load


@pytest.fixture
def problems(load, tmp_path):
    """The error's text, each line starting at its line number."""

    def problems(content, **options):
        with pytest.raises(ConfigError) as raised:
            load(content, **options)
        file = f"{tmp_path / 'config.yaml'}:"
        lines = str(raised.value).splitlines()
        assert all(line.startswith(file) for line in lines)
        return "\n".join(line.removeprefix(file) for line in lines)

    return problems
