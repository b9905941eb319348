"""Finds the operation that a server would run for a path.

Policy, confirmation and pins are decided for one tool, so a value must not turn its path into that of
another. Encoding cannot ensure that, because many servers decode ``%2F`` before they route: Kubernetes
takes the namespace ``default/secrets`` for a request to list secrets.
"""

from dataclasses import dataclass, field
from urllib.parse import unquote

_ANY = "{}"
_MAX_SEGMENTS = 100


@dataclass(slots=True)
class _Node:
    depth: int
    children: dict[str, "_Node"] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # The operations whose path ends here.


class Routes:
    """The paths of one file's operations, as a tree of segments under each method."""

    def __init__(self) -> None:
        self._root = _Node(0)
        self._nodes: dict[str, _Node] = {}

    def add(self, method: str, template: str, name: str) -> None:
        node = self._root
        for segment in _segments(method, template.partition("#")[0].partition("?")[0]):
            node = node.children.setdefault(_ANY if "{" in segment else segment, _Node(node.depth + 1))
        node.names.append(name)
        self._nodes[name] = node

    def other_than(self, name: str, method: str, path: str) -> str | None:
        """The operation that this path could run in place of ``name``, if there is one."""
        own, found = self._nodes[name], _match(self._root, _segments(method, path), False)
        return found.names[0] if found and found is not own and found.depth >= own.depth else None


def _segments(method: str, path: str) -> list[str]:
    return [method, *filter(None, unquote(path).split("/", _MAX_SEGMENTS))]


def _match(node: _Node, segments: list[str], takes_the_rest: bool) -> _Node | None:
    """As routers do, prefer a literal segment to a parameter, and let a last parameter hold slashes."""
    if node.depth == len(segments):
        return node if node.names else None
    for key in dict.fromkeys((segments[node.depth], _ANY)):
        if key in node.children and (found := _match(node.children[key], segments, key == _ANY)):
            return found
    return node if takes_the_rest and node.names else None
