"""YAML text as plain data that remembers its lines.

Every scalar stays the string that was typed, and the models convert it. YAML's own guesses would
turn ``3.10`` into 3.1, ``0755`` into 493 and ``no`` into false.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gateway.config.variables import expand

Location = tuple[str | int, ...]

MAX_FILE_BYTES = 4 * 2**20
MAX_VALUES = 200_000

_FREE_TEXT = {"args", "env", "headers"}
# Leaving these out means "everything", which is never what an emptied list was meant to say.
_NEVER_BLANK = {"allow", "include", "auth", "upstreams"}
_SYNTAX_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'{'": "put quotes around a value that holds { or ${",
    "escape": "put a Windows path or a pattern in single quotes",
    "alias": 'put quotes around a value that starts with *, as in "*"',
    "cannot start any token": "put quotes around the value",
    "mapping values are not allowed": 'check the indentation, and put quotes around a value that holds ": "',
    "<block end>": "check the indentation",
}


class ConfigError(Exception):
    """What is wrong with the settings and how to fix it, one problem a line."""


class Document:
    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self.path = path
        self.variables: dict[str, str] = {}
        self.problems: list[str] = []
        self._environ = environ
        self._lines: dict[Location, int] = {(): 1}
        self._values = 0
        try:
            root = self._compose()
            self.data = {} if root is None else self._convert(root, ())
        except RecursionError:
            raise ConfigError(f"{path}: nested too deeply, or an anchor refers to itself") from None

    def report(self, location: Location, message: str) -> None:
        known = next(location[:n] for n in range(len(location), -1, -1) if location[:n] in self._lines)
        key = ".".join(map(str, location))
        self.problems.append(f"{self.path}:{self._lines[known]}: {key + ': ' if key else ''}{message}")

    def raise_problems(self) -> None:
        if self.problems:
            raise ConfigError("\n".join(self.problems))

    def _compose(self) -> yaml.Node | None:
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise ConfigError(f"{self.path}: larger than {MAX_FILE_BYTES} bytes")
            root: yaml.Node | None = yaml.compose(self.path.read_bytes(), yaml.SafeLoader)
        except FileNotFoundError:
            raise ConfigError(f"{self.path}: no such file; `toolway init` writes one") from None
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            # The library's own message quotes the line, which may hold a secret.
            unclosed = "<stream end>" in str(error.problem) or "end of stream" in str(error.problem)
            mark = (unclosed and error.context_mark) or error.problem_mark
            what = ", ".join(filter(None, [error.context, error.problem]))
            hint = next((f"; {hint}" for sign, hint in _SYNTAX_HINTS.items() if sign in what), "")
            raise ConfigError(f"{self.path}:{mark.line + 1 if mark else 1}: {what}{hint}") from None
        except yaml.reader.ReaderError as error:
            where = f"{error.reason} at position {error.position}"
            raise ConfigError(f"{self.path}: {where}; save the file as UTF-8 text") from None
        return root

    def _convert(self, node: yaml.Node, location: Location) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"{self.path}: more than {MAX_VALUES} values once its anchors are expanded")
        self._lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if node.tag.endswith(":null") and not (len(location) == 4 and location[2] in _FREE_TEXT):
            return None
        if node.tag.startswith("!"):
            self.report(location, "YAML reads a leading ! as a tag; put quotes around the value")
        try:
            return expand(node.value, self._environ, self.variables)
        except ValueError as error:
            self.report(location, str(error))
            return ""

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        data: dict[str, Any] = {}
        pairs = self._pairs(node, location)
        disabled = pairs.get("enabled")
        if len(location) == 2 and disabled and str(disabled[1].value).lower() in ("false", "no", "off"):
            return {"enabled": False}  # Its variables need not be set.
        for name, (key, value) in pairs.items():
            if not location and name.startswith("x-"):
                continue  # A place to keep anchors.
            here = (*location, name)
            self._lines[here] = key.start_mark.line + 1
            if (converted := self._convert(value, here)) is not None:
                data[name] = converted
            elif here == ("upstreams",):
                data[name] = {}
            elif name in _NEVER_BLANK or location in (("upstreams",), ("endpoints",)):
                self.report(here, "has no value; give it one, or remove the key")
        return data

    def _pairs(self, node: yaml.Node, location: Location) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own keys, over those that ``<<`` merges in."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        self._values += len(node.value)
        if not isinstance(node, yaml.MappingNode) or self._values > MAX_VALUES:
            raise ConfigError(f"{self.path}:{node.start_mark.line + 1}: << needs a mapping of modest size")
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._pairs(parent, location) | merged
            elif not isinstance(key, yaml.ScalarNode):
                self.report(location, "a key must be text; put quotes around a value that starts with {")
            elif key.value in own:
                self._lines[(*location, key.value)] = key.start_mark.line + 1
                first = own[key.value][0].start_mark.line + 1
                self.report((*location, key.value), f"repeated key, first on line {first}; remove one")
            else:
                own[key.value] = (key, value)
        return merged | own
