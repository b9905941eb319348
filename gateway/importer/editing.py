"""Adding upstreams to the YAML file by inserting text, so that all else stays byte for byte."""

import errno
import math
import os
import re
import shutil
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from gateway.store.files import replacing


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break, and keep a value on one line.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def with_upstreams(saved: bytes, upstreams: dict[str, Any]) -> bytes:
    encoding = yaml.reader.Reader(saved).encoding or "utf-8"
    text = saved.decode(encoding)
    newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    start, end, addition = _insertion(text, upstreams)
    return (text[:start] + addition.replace("\n", newline) + text[end:]).encode(encoding)


def replace_file(path: Path, content: bytes, check: Callable[[Path], None]) -> None:
    """All or nothing, since a running gateway reloads the file. ``check`` sees the draft, and may raise."""
    path = path.resolve()  # A symlink stays one.
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, content) as draft:
        if path.exists():
            shutil.copymode(path, draft)
        check(draft)


def _insertion(text: str, upstreams: dict[str, Any]) -> tuple[int, int, str]:
    """The span of ``text`` to replace, and what takes its place."""
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        return len(text), len(text), _block({"upstreams": upstreams}, 0, text)
    key, value = next((pair for pair in root.value if pair[0].value == "upstreams"), (None, None))
    if key is None or value is None:
        return _into(root, text, {"upstreams": upstreams})
    if isinstance(value, yaml.MappingNode) and (value.value or root.flow_style):
        return _into(value, text, upstreams)
    # Blank, `null` or `{}`: that goes, and the comments around it stay.
    after = value.end_mark.index
    later = [other.start_mark.index for other, _ in root.value if other.start_mark.index > after]
    end = _end_of_block(text, after, min(later, default=root.end_mark.index), key.start_mark.column + 1)
    start = len(text[: value.start_mark.index].rstrip(" "))
    kept = re.sub(r"\r\n?", "\n", text[after:end])
    return start, end, kept + _block(upstreams, key.start_mark.column + 2, text[:end])


def _into(mapping: yaml.MappingNode, text: str, pairs: dict[str, Any]) -> tuple[int, int, str]:
    if mapping.flow_style:
        at = text.index("{", mapping.start_mark.index) + 1
        return at, at, _dump(pairs, flow=True).strip()[1:-1] + ", "
    indent = mapping.value[0][0].start_mark.column
    at = _end_of_block(text, mapping.start_mark.index, mapping.end_mark.index, indent)
    return at, at, _block(pairs, indent, text[:at])


def _end_of_block(text: str, start: int, limit: int, indent: int) -> int:
    """After its last line. Blank lines and outdented comments belong to whatever comes next."""
    lines = text[start:limit].splitlines(keepends=True)
    while len(lines) > 1 and (not lines[-1].strip() or lines[-1][:indent].strip().startswith("#")):
        lines.pop()
    return start + sum(map(len, lines))


def _block(pairs: dict[str, Any], indent: int, before: str) -> str:
    on_a_new_line = before in ("", "\ufeff") or before[-1] in "\r\n"
    return ("" if on_a_new_line else "\n") + textwrap.indent(_dump(pairs, flow=False), " " * indent)


def _dump(data: dict[str, Any], *, flow: bool) -> str:
    return yaml.dump(
        data, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=math.inf
    )
