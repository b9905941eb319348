"""Which endpoint a URL path names, and with which route values."""

import re
from urllib.parse import unquote

from gateway.config import Config
from gateway.config.endpoint import EndpointSettings, unsafe_because
from gateway.protocol.errors import INVALID_REQUEST
from gateway.server.eras import BadRequest

_NO_VALUES: dict[str, str] = {}


class Paths:
    def __init__(self, config: Config) -> None:
        endpoints = config.endpoints.items()
        self._fixed = {each.path.rstrip("/"): name for name, each in endpoints if not each.params}
        # A literal segment wins over a parameter, and a parameter with a pattern over one without.
        self._patterns = sorted(
            ((name, each) for name, each in endpoints if each.params),
            key=lambda pair: [(bool(param), not pattern) for param, pattern, _ in pair[1].segments],
        )

    def match(self, raw_path: str) -> tuple[str, dict[str, str]] | None:
        """Both spellings are served, with and without a last slash. Raises ``BadRequest``."""
        if (path := raw_path.removesuffix("/")) in self._fixed:
            return self._fixed[path], _NO_VALUES
        parts = [unquote(part, errors="surrogateescape") for part in path.split("/")[1:]]
        for name, endpoint in self._patterns:
            if (values := _values(endpoint, parts)) is not None:
                return name, values
        return None


def _values(endpoint: EndpointSettings, parts: list[str]) -> dict[str, str] | None:
    if len(parts) != len(endpoint.segments):
        return None
    pairs = list(zip(endpoint.segments, parts, strict=True))
    if any(literal != part for (param, _, literal), part in pairs if not param):
        return None
    for (param, pattern, _), part in pairs:
        if param and (reason := unsafe_because(part)):
            raise BadRequest(INVALID_REQUEST, f"The [{param}] route value {reason}.")
        if pattern and not re.fullmatch(pattern, part):
            return None
    return {param: part for (param, _, _), part in pairs if param}
