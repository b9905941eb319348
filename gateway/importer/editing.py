"""Adding and removing entries of the YAML file as text, so that all else stays byte for byte."""

import errno
import math
import os
import re
import shutil
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from gateway.config.document import ConfigError, read_config
from gateway.config.load import load_config
from gateway.store.files import replacing

_KEYS = ("auth", "keys")
_Splice = tuple[int, int, str]  # The start and end of the text to replace, and what takes its place.


class _Dumper(yaml.SafeDumper):
    """Writes YAML as people do: lists on one line, and no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break, and keep a value on one line.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


class ConfigFile:
    """A config file as it is written, which need not exist yet. Reading it resolves no variable."""

    def __init__(self, path: Path, *, must_exist: bool = False) -> None:
        self.path = path
        try:
            self.saved = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        self.data = _read(path) if self.saved or must_exist else {}
        self.upstreams: dict[str, Any] = self.data.get("upstreams") or {}

    @property
    def variables(self) -> set[str]:
        """The names of the variables that the file mentions, even in a comment or a disabled upstream."""
        return set(re.findall(r"\$\{(?:env:)?(\w+)", self.saved.replace(b"\0", b"").decode("latin-1")))

    def with_upstreams(self, changes: dict[str, Any]) -> bytes:
        """The file's content with each upstream added or replaced, or removed if its settings are None.

        Raises ``ConfigError`` unless the result says that, and all else as before.
        """
        content = self.saved
        kept = {name: settings for name, settings in self.upstreams.items() if name not in changes}
        added = {name: settings for name, settings in changes.items() if settings is not None}
        expected = self.data | {"upstreams": kept | {name: _as_read(each) for name, each in added.items()}}
        with suppress(ConfigError, KeyError, yaml.YAMLError):
            for name in changes.keys() & self.upstreams.keys():
                content = without_entry(content, ("upstreams", name))
            content = with_entries(content, ("upstreams",), added) if added else content
            if _read(self.path, content) == expected:
                return content
        raise ConfigError(
            f"{self.path}: cannot {'add to' if added else 'remove from'} it without changing what else it "
            "says; write `upstreams:` as a plain block without anchors, or edit it by hand"
        )

    def problems_after(self, changes: dict[str, Any]) -> str:
        """Why the changed file would not load, if the present one does. No secret is read."""
        return self._new_problems(self.with_upstreams(changes))

    def _new_problems(self, changed: bytes) -> str:
        try:
            load_config(self.path, content=self.saved, needs=lambda _: False)
        except ConfigError:
            return ""  # The change may be a step in mending it.
        try:
            load_config(self.path, content=changed, needs=lambda _: False)
        except ConfigError as error:
            return re.sub(rf"(?m)^{re.escape(str(self.path))}:\d+: ", "  ", str(error))
        return ""

    def change_upstreams(self, changes: dict[str, Any]) -> None:
        self._write(self.with_upstreams(changes))

    @property
    def keys(self) -> dict[str, Any]:
        auth = self.data.get("auth")
        return keys if isinstance(auth, dict) and isinstance(keys := auth.get("keys"), dict) else {}

    def add_key(self, name: str, settings: dict[str, Any] | str) -> None:
        expected = self.keys | yaml.load(_dump({name: settings}, flow=False), yaml.BaseLoader)
        self._change_keys(lambda: with_entries(self.saved, _KEYS, {name: settings}), expected)

    def replace_key(self, name: str, key: str) -> None:
        """Change only the key itself, so that the caller's other settings keep their comments."""
        bare = not isinstance(self.keys[name], dict)
        expected = self.keys | {name: key if bare else self.keys[name] | {"key": key}}
        location = (*_KEYS, name) if bare else (*_KEYS, name, "key")
        self._change_keys(lambda: _spliced(self.saved, partial(_replacement, location, key)), expected)

    def remove_key(self, name: str) -> None:
        expected = {other: settings for other, settings in self.keys.items() if other != name}
        if expected or self.data["auth"].keys() & {"jwt", "login"}:
            self._change_keys(
                lambda: without_entry(self.saved, (*_KEYS, name) if expected else _KEYS), expected
            )
            return
        raise ConfigError(
            f"{name} has the only key, and without one nobody could connect. Add another first, or end this "
            f"one with `toolway key add {name} --rotate`."
        )

    def _change_keys(self, edit: Callable[[], bytes], expected: dict[str, Any]) -> None:
        """Write the edited file if it has these keys, says all else as before, and still loads."""
        content = None
        with suppress(ConfigError, KeyError, yaml.YAMLError):
            edited = edit()
            if _keys_and_the_rest(_read(self.path, edited)) == (expected, _keys_and_the_rest(self.data)[1]):
                content = edited
        if content is None:
            raise ConfigError(
                f"{self.path}: cannot change its keys without changing what else it says; write `auth:` as a "
                "plain block without anchors, or edit it by hand"
            )
        if problems := self._new_problems(content):
            raise ConfigError(f"{self.path} was not changed, because it would no longer load:\n{problems}")
        self._write(content)

    def _write(self, content: bytes) -> None:
        def check(_: Path) -> None:
            if self.path.exists() and self.path.read_bytes() != self.saved:
                raise ConfigError(f"{self.path}: it was changed meanwhile; run the command again")

        try:
            replace_file(self.path, content, check)
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None


def _keys_and_the_rest(data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    auth = dict(data["auth"]) if isinstance(data.get("auth"), dict) else {}
    return auth.pop("keys", None) or {}, data | {"auth": auth}


def _read(path: Path, content: bytes | None = None) -> dict[str, Any]:
    document = read_config(path, content)
    if not isinstance(document.data.get("upstreams") or {}, dict):
        document.report(("upstreams",), "expected `name: settings` pairs")
    document.raise_problems()
    return document.data


def _as_read(settings: dict[str, Any]) -> Any:
    """An upstream's settings as ``_read`` gives them back: all text, and nothing of a disabled one."""
    if not settings.get("enabled", True):
        return {"enabled": False}
    return yaml.load(_dump(settings, flow=False), yaml.BaseLoader)


def with_entries(saved: bytes, section: Sequence[str], entries: dict[str, Any]) -> bytes:
    """The file with ``entries`` added to the mapping at ``section``, which is created if it is missing."""
    return _spliced(saved, lambda text, root: _insertion(text, root, section, entries))


def without_entry(saved: bytes, location: Sequence[str]) -> bytes:
    """The file without the key at ``location``. Raises ``KeyError`` if it is not written there."""
    return _spliced(saved, lambda text, root: _removal(text, root, location))


def _spliced(saved: bytes, edit: Callable[[str, yaml.Node | None], _Splice]) -> bytes:
    encoding = yaml.reader.Reader(saved).encoding or "utf-8"
    text = saved.decode(encoding)
    newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    start, end, addition = edit(text, yaml.compose(text, yaml.SafeLoader))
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


def _pair(mapping: yaml.Node | None, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else ()
    return next((pair for pair in pairs if pair[0].value == name), None)


def _nested(section: Sequence[str], entries: dict[str, Any]) -> dict[str, Any]:
    return {section[0]: _nested(section[1:], entries)} if section else entries


def _insertion(
    text: str, parent: yaml.Node | None, section: Sequence[str], entries: dict[str, Any]
) -> _Splice:
    if not isinstance(parent, yaml.MappingNode):
        return len(text), len(text), _block(_nested(section, entries), 0, text)
    if not section or not (pair := _pair(parent, section[0])):
        return _into(parent, text, _nested(section, entries))
    key, value = pair
    if isinstance(value, yaml.MappingNode) and (value.value or parent.flow_style):
        return _insertion(text, value, section[1:], entries)
    entries, after = _nested(section[1:], entries), value.end_mark.index
    if parent.flow_style:
        return value.start_mark.index, after, _dump(entries, flow=True).strip()
    # The value is blank, `{}` or one word such as `none`. It goes, and the comments around it stay.
    end = _end_of_block(text, after, _next_key(parent, key), key.start_mark.column + 1)
    start = len(text[: value.start_mark.index].rstrip(" "))
    kept = re.sub(r"\r\n?", "\n", text[after:end])
    return start, end, kept + _block(entries, key.start_mark.column + 2, text[:end])


def _removal(text: str, parent: yaml.Node | None, location: Sequence[str]) -> _Splice:
    if not isinstance(parent, yaml.MappingNode) or not (pair := _pair(parent, location[0])):
        raise KeyError(location[0])
    key, value = pair
    if location[1:]:
        return _removal(text, value, location[1:])
    start, limit = key.start_mark.index, _next_key(parent, key)
    if parent.flow_style:
        return start, min(limit, parent.end_mark.index - 1), ""
    end = _end_of_block(text, start, limit, key.start_mark.column + 1)
    return start - key.start_mark.column, end, ""


def _replacement(location: Sequence[str], value: str, text: str, node: yaml.Node | None) -> _Splice:
    for name in location:
        if not (pair := _pair(node, name)):
            raise KeyError(name)
        node = pair[1]
    assert node
    return node.start_mark.index, node.end_mark.index, f'"{value}"'


def _next_key(mapping: yaml.MappingNode, key: yaml.Node) -> int:
    """Where the key after this one starts, or else where the mapping ends."""
    starts = [other.start_mark.index for other, _ in mapping.value]
    return int(min((at for at in starts if at > key.start_mark.index), default=mapping.end_mark.index))


def _into(mapping: yaml.MappingNode, text: str, pairs: dict[str, Any]) -> _Splice:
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
