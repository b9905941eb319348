"""YAML text as plain data that remembers its lines.

Every scalar stays the string that was typed, and the models convert it. YAML's own guesses would
turn ``3.10`` into 3.1, ``0755`` into 493 and ``no`` into false.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

Location = tuple[str | int, ...]

MAX_FILE_BYTES = 4 * 2**20
MAX_VALUES = 200_000

_FREE_TEXT = {"args", "env", "headers"}
# Leaving these out means "everything", which is never what an emptied list was meant to say.
_NEVER_BLANK = {
    "guards",
    "hook",
    "stages",
    "sandbox",
    "allow",
    "include",
    "auth",
    "upstreams",
    "scope",
    "claims",
}
_NAMED_ENTRIES = {("upstreams",), ("endpoints",), ("auth", "keys")}
NO_BREAK_SPACE = "text pasted from a web page can hold no-break spaces; retype the spaces"
_CLIENT_LISTS = {"mcpServers", "servers", "context_servers", "extensions", "mcp"}
_FOLDER_KEYS = {"cwd", "state_dir", "roots"}
_FALSE = {"false", "no", "off", "0", "f", "n"}
# For these the fault is where the construct began, not where the parser gave up.
_UNFINISHED = ("end of stream", "while parsing a flow", "simple key")
_SYNTAX_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'{'": "put quotes around a value that holds { or ${",
    "escape": "put a Windows path or a pattern in single quotes",
    "alias": 'put quotes around a value that starts with *, as in "*"',
    "'`'": "remove the ``` lines, or put quotes around the value",
    "cannot start any token": "put quotes around the value",
    "mapping values are not allowed": 'check the indentation, and put quotes around a value that holds ": "',
    "<block end>": "check the indentation",
    "simple key": "a key needs a colon and a space after it",
    "quoted scalar": "close the quote or the bracket",
    "while parsing a flow": "close the quote or the bracket, and put commas between items",
    "another document": "remove the ---",
}


class ConfigError(Exception):
    """What is wrong with the settings and how to fix it, one problem a line."""


def strings_in(data: Any, location: Location = ()) -> Iterator[tuple[Location, str]]:
    """Every string in nested data, with where it stands."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from strings_in(value, (*location, key))
    elif isinstance(data, str):
        yield location, data


def map_strings(data: Any, change: Callable[[Location, str], Any], location: Location = ()) -> Any:
    """A copy of nested data, with ``change`` applied to every string."""
    if isinstance(data, dict):
        return {key: map_strings(value, change, (*location, key)) for key, value in data.items()}
    if isinstance(data, list):
        return [map_strings(value, change, (*location, index)) for index, value in enumerate(data)]
    return change(location, data) if isinstance(data, str) else data


def read_config(path: Path, content: bytes | None = None) -> "Document":
    """The config file as it is written, with no variable filled in. ``content`` stands in for its own."""
    document = Document(path, content)
    if document.data.keys() & _CLIENT_LISTS and "upstreams" not in document.data:
        raise ConfigError(
            f"{path}:1: this is a client's server list; `toolway import {path} -c NEW.yaml` converts it"
        )
    document.raise_problems()
    return document


def read_plain_yaml(path: Path) -> dict[str, Any]:
    """Another program's YAML file, read with the same care and the same limits as our own."""
    if not path.is_file():
        raise ConfigError(f"{path}: No such file")
    document = Document(path)
    document.raise_problems()
    return document.data


def is_false(switch: object) -> bool:
    return str(switch).lower() in _FALSE


class Document:
    """A config file as plain data. It collects problems, so that all are reported with their lines."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        self._problems: list[tuple[int, str]] = []
        self._lines: dict[Location, int] = {(): 1}
        self._values = 0
        try:
            root = self._compose(content)
            data = None if root is None else self._convert(root, ())
        except RecursionError:
            raise ConfigError(f"{path}: nested too deeply, or an anchor refers to itself") from None
        if not isinstance(data, dict | None):
            raise ConfigError(f"{path}:1: expected `key: value` pairs, starting with `upstreams:`")
        self.data: dict[str, Any] = data or {}

    def report(self, location: Location, message: str) -> None:
        self._problems.append(self._placed(location, message))

    def describe(self, location: Location, message: str) -> str:
        """A message with its file, line and key, as an error would give it."""
        line, text = self._placed(location, message)
        return f"{self.path}:{line}: {text}"

    def _placed(self, location: Location, message: str) -> tuple[int, str]:
        known = next(location[:n] for n in range(len(location), -1, -1) if location[:n] in self._lines)
        # After a missing space or an `=`, what YAML took for a key goes on with the value.
        key = ".".join(re.sub(r"(?s)([:=]).+", r"\1...", str(step)) for step in location)
        return self._lines[known], f"{key}: {message}" if key else message

    def error(self) -> ConfigError:
        in_order = sorted(dict.fromkeys(self._problems), key=lambda problem: problem[0])
        return ConfigError("\n".join(f"{self.path}:{line}: {message}" for line, message in in_order))

    def raise_problems(self) -> None:
        if self._problems:
            raise self.error()

    def _compose(self, saved: bytes | None) -> yaml.Node | None:
        try:
            if saved is None and self.path.stat().st_size > MAX_FILE_BYTES:
                raise ConfigError(f"{self.path}: larger than {MAX_FILE_BYTES} bytes")
            saved = self.path.read_bytes() if saved is None else saved
            root: yaml.Node | None = yaml.compose(saved, yaml.SafeLoader)
        except FileNotFoundError:
            raise ConfigError(f"{self.path}: no such file; `toolway init` writes one") from None
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            # The library's own message quotes the line, which may hold a secret.
            what = re.sub(
                r"(alias|anchor|handle) '.*?'", r"\1", ", ".join(filter(None, [error.context, error.problem]))
            )
            mark = (any(sign in what for sign in _UNFINISHED) and error.context_mark) or error.problem_mark
            hint = next((f"; {hint}" for sign, hint in _SYNTAX_HINTS.items() if sign in what), "")
            hint += f"; {NO_BREAK_SPACE}" if "\xa0".encode() in (saved or b"") else ""
            raise ConfigError(f"{self.path}:{mark.line + 1 if mark else 1}: {what}{hint}") from None
        except yaml.reader.ReaderError as error:
            where = f"{error.reason} at position {error.position}"
            raise ConfigError(f"{self.path}: {where}; save the file as UTF-8 text") from None
        return root

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise ConfigError(f"{self.path}: more than {MAX_VALUES} values once its anchors are expanded")

    def _convert(self, node: yaml.Node, location: Location) -> Any:
        self._count(1)
        self._lines.setdefault(location, node.start_mark.line + 1)
        if problem := _misreading(node, location):
            self.report(location, problem)
            return ""
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if node.tag.endswith(":null") and not _is_free_text(location):
            return None
        if location[-1:] != ("description",):
            self._check_spaces(node, location)
        return node.value

    def _check_spaces(self, node: yaml.Node, location: Location) -> None:
        if isinstance(node, yaml.ScalarNode) and not node.style and "\xa0" in node.value:
            self.report(location, NO_BREAK_SPACE)

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        data: dict[str, Any] = {}
        pairs = self._pairs(node, location)
        is_upstream = len(location) == 2 and location[0] == "upstreams"
        if is_upstream and "enabled" in pairs and is_false(pairs["enabled"][1].value):
            return {"enabled": False}  # The rest of it may be unfinished.
        for name, (key, value) in pairs.items():
            if not location and name.startswith("x-"):
                continue  # A place to keep anchors.
            here = (*location, name)
            self._lines[here] = key.start_mark.line + 1
            self._check_spaces(key, here)
            if (converted := self._convert(value, here)) is not None:
                data[name] = converted
            elif here == ("upstreams",):
                data[name] = {}
            elif (
                name in _NEVER_BLANK
                or location in _NAMED_ENTRIES
                or location[-1:] in (("claims",), ("params",))
                or _restricts(location)
            ):
                self.report(here, "has no value; give it one, or remove the key")
        return data

    def _pairs(self, node: yaml.Node, location: Location) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own keys, over those that ``<<`` merges in."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        if not isinstance(node, yaml.MappingNode):
            raise ConfigError(f"{self.path}:{node.start_mark.line + 1}: << needs a mapping, such as *anchor")
        self._count(1 + len(node.value))
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._pairs(parent, location) | merged
            elif not isinstance(key, yaml.ScalarNode):
                self.report(location, "a key must be text; put quotes around a value that starts with {")
            elif node.flow_style and value.start_mark.index == value.end_mark.index:
                # `{exclude: a, b}` and `{exclude:a}` would otherwise lose a filter without a word.
                fix = "put a space after a colon, brackets around a list, quotes around text with { or ,"
                self.report(location, f"a key inside {{ }} has no value; {fix}")
            elif key.value in own:
                self._lines[(*location, key.value)] = key.start_mark.line + 1
                first = own[key.value][0].start_mark.line + 1
                self.report((*location, key.value), f"repeated key, first on line {first}; remove one")
            else:
                own[key.value] = (key, value)
        return merged | own


def _is_free_text(location: Location) -> bool:
    in_command = len(location) == 3 and location[0] == "secret_commands"
    return in_command or (len(location) == 4 and location[2] in _FREE_TEXT)


def _misreading(node: yaml.Node, location: Location) -> str | None:
    """How YAML's syntax would silently change a value that was typed as plain text, such as a password."""
    if not isinstance(node, yaml.ScalarNode):
        return None
    source = node.start_mark.buffer or ""
    start, end = node.start_mark.pointer or 0, node.end_mark.pointer or 0
    typed, quote_it = source[start:end], "put quotes around the value"
    if node.tag.startswith("!") or (typed.startswith("!") and not re.match(r"!!(str|int|bool)\s", typed)):
        return f"YAML reads a leading ! as a tag; {quote_it}"
    if (anchor := re.match(r"&([\w-]+)(\s?)", typed)) and not node.style:
        in_use = f"*{anchor[1]}" in source or node.value.startswith("${")
        if not node.value or not anchor[2] or not in_use:
            return f"YAML reads a leading & as an anchor, and drops it from the value; {quote_it}"
    if not typed and _is_free_text(location) and re.match(r"[ \t]+#[^\s#]", source[end : end + 80]):
        return f"YAML reads a leading # as a comment; {quote_it}, or a space after the #"
    if node.style in ("|", ">") and not node.value:
        return f"YAML reads a leading {node.style} as the start of a block of text; {quote_it}"
    if location[-1:] == ("description",):
        return None
    if node.style == '"' and re.search(r'\b[A-Za-z]:\\[^\\"]', typed):
        return "YAML reads \\ between double quotes as an escape; put a Windows path in single quotes"
    if not node.style and re.search(r"[\r\n][ \t]*- ", typed):
        return "YAML joins the next line to this value; indent the items of a list alike"
    if typed == "~" and location and location[-1] in _FOLDER_KEYS and len(location) <= 3:
        return 'YAML reads ~ as no value; write "~" for the home folder'
    return None


def _restricts(location: Location) -> bool:
    """Whether this mapping is a guard or holds fixed arguments, where a key with no value must not vanish."""
    return location[:1] == ("upstreams",) and (
        location[2:3] == ("guards",) or location[2:5:2] == ("tools", "arguments")
    )
