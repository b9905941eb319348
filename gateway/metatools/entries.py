"""One tool as a search shows it: whole, in one line, shortened to a size, or opened at a part."""

import re
import textwrap
from itertools import islice
from typing import Any
from urllib.parse import unquote

from msgspec import Raw

from gateway.catalog.tools import Tool
from gateway.metatools.definitions import InvalidInput, Search
from gateway.metatools.returns import returns_of
from gateway.protocol.codec import FIELDS, Json, clip, compact, decode, encode, parse
from gateway.protocol.messages import list_in, object_in

_FIELDS = {
    "brief": ("annotations",),
    "full": ("inputSchema", "annotations"),
    "all": ("inputSchema", "outputSchema", "annotations"),
}
_LINE_ARGUMENTS, _LINE_CHARACTERS = 6, 60
_FIRST_SENTENCE = re.compile(r"\.\s|\n\s*\n")

CUT = "…"
_HOW_TO_OPEN = "Open it with expand: NAME, or a part with NAME#/properties/x"
_DEFINITIONS = ("$defs", "definitions")
_REFERENCE = re.compile(rb'"\$ref":"#/(\$defs|definitions)/([^"/\\]+)')
# Ever harsher cuts: the characters of a text, the depth of nesting, and the members of an object or array.
_CUTS = [
    (1000, 12, 200),
    (200, 8, 60),
    (80, 6, 60),
    (80, 4, 60),
    (40, 4, 40),
    (40, 2, 60),
    (40, 1, 150),
    (40, 1, 20),
    (10, 0, 5),
]


def entry(tool: Tool, detail: str, with_returns: bool = False) -> bytes:
    shown: Json = {"name": tool.name, "description": _description(tool)}
    for field in _FIELDS[detail]:
        if field in tool.definition and (text := compact(tool.definition[field])) != b"{}":
            shown[field] = Raw(text)
    if with_returns and "outputSchema" in tool.definition and (returns := returns_of(tool)):
        shown["returns"] = returns
    return encode(shown)


def one_line(tool: Tool) -> str:
    """Such as ``files__read_file(path, head?): Read a file``. The required arguments come first."""
    schema = decode(tool.definition["inputSchema"], FIELDS)
    required = list_in(schema, "required")
    names = sorted(object_in(schema, "properties"), key=lambda name: name not in required)
    arguments = [name[:40] + ("" if name in required else "?") for name in names[:_LINE_ARGUMENTS]]
    if len(names) > _LINE_ARGUMENTS:
        arguments.append(CUT)
    sentence = _FIRST_SENTENCE.split(_description(tool)[:500].strip())[0].removesuffix(".")
    words = " ".join(sentence.split())
    if len(words) > _LINE_CHARACTERS:
        words = textwrap.wrap(words, _LINE_CHARACTERS)[0] + CUT
    return f"{tool.name}({', '.join(arguments)})" + (f": {words}" if words else "")


def shortened_entry(tool: Tool, detail: str, room: int) -> bytes:
    """An entry of at most ``room`` bytes, which says how to open the rest."""
    shown: Json = {"name": tool.name, "description": "", "shortened": _HOW_TO_OPEN}
    shown["description"] = _shortened_text(_description(tool), (room - len(encode(shown))) // 3)
    for field in _FIELDS[detail]:
        left = room - len(encode(shown)) - len(f',"{field}":')
        if field in tool.definition and left > 20:
            shown[field] = _shortened(parse(tool.definition[field]), left)
    return encode(shown)


def expanded(tool: Tool, pointer: str, offset: int, limit: int) -> bytes:
    """The answer to ``expand``: a whole tool, or the part of it at a JSON pointer.

    A part that is too large comes in pages of its members or characters, and ``offset`` counts those.
    """
    if not pointer:
        room = limit - len(encode({"ok": True, "tools": [], "hasMore": False}))
        text = entry(tool, "all")
        text = text if len(text) <= room else shortened_entry(tool, "all", room)
        return encode({"ok": True, "tools": [Raw(text)], "hasMore": False})
    part = _part_at(tool, pointer)
    room = limit - len(encode({"ok": True, "part": "", "nextOffset": 10**9}))
    if isinstance(part, str):
        page: Any = clip(part[offset:], room)
    elif isinstance(part, dict | list):
        page = _page(part, offset, room)
    else:
        return encode({"ok": True, "part": part, "nextOffset": None})
    end = offset + len(page)
    return encode({"ok": True, "part": page, "nextOffset": end if end < len(part) else None})


def _description(tool: Tool) -> str:
    return tool.text("description") or tool.text("title")


def _part_at(tool: Tool, pointer: str) -> Any:
    """A pointer starts at the input schema, as its own ``$ref``s do, unless it names a field of the tool."""
    steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in pointer.strip("/").split("/")]
    part = parse(entry(tool, "all"))
    for step in steps if steps[0] in part else ["inputSchema", *filter(None, steps)]:
        if isinstance(part, list) and step in map(str, range(len(part))):
            part = part[int(step)]
        elif isinstance(part, dict) and step in part:
            part = part[step]
        else:
            known = f"; there are {', '.join(islice(part, 20))}" if isinstance(part, dict) else ""
            raise InvalidInput(f"expand: there is no [{step[:50]}] at that place{known}", Search.shape)
    return part


def _page(part: Json | list[Any], offset: int, room: int) -> Any:
    """As many whole members as fit. A first one that is too large by itself is shortened."""
    kept: list[Any] = []
    members = part.items() if isinstance(part, dict) else enumerate(part)
    for key, member in islice(members, offset, None):
        size = len(encode([key, member]))
        if size > room:
            if not kept:
                key = _shortened_text(str(key), room // 2)
                kept.append((key, _shortened(member, room - len(encode(key)) - 3)))
            break
        kept.append((key, member))
        room -= size
    return dict(kept) if isinstance(part, dict) else [member for _, member in kept]


def _shortened(schema: Any, room: int) -> Any:
    """The mildest cut that fits. The definitions that it refers to follow, nearest first, while they fit."""
    definitions = {}
    if isinstance(schema, dict):
        definitions = {key: schema[key] for key in _DEFINITIONS if isinstance(schema.get(key), dict)}
        schema = {key: value for key, value in schema.items() if key not in definitions}
    cuts = (_cut(schema, *cut) for cut in _CUTS)
    kept: Any = next((each for each in cuts if len(encode(each)) <= room), CUT)
    wanted = _REFERENCE.findall(encode(kept)) if definitions else []
    for section, name in ((section.decode(), name.decode()) for section, name in wanted):
        if name in definitions.get(section, ()) and name not in kept.get(section, ()):
            left = room - len(encode([kept, section, name])) - 5
            if left < 100:
                break
            definition = _shortened(definitions[section][name], left)
            kept.setdefault(section, {})[name] = definition
            wanted += _REFERENCE.findall(encode(definition))
    return kept


def _cut(value: Any, characters: int, depth: int, members: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= characters + 1 else value[:characters] + CUT
    if not isinstance(value, dict | list) or not value:
        return value
    if depth < 0:
        return CUT
    if isinstance(value, list):
        items = [_cut(item, characters, depth - 1, members) for item in value[:members]]
        return [*items, CUT] if len(value) > members else items
    kept = {
        key: each if key == "$ref" and isinstance(each, str) else _cut(each, characters, depth - 1, members)
        for key, each in islice(value.items(), members)
    }
    return {**kept, CUT: f"{len(value) - members} more"} if len(value) > members else kept


def _shortened_text(text: str, room: int) -> str:
    return text if clip(text, room) == text else clip(text, room - len(CUT.encode())) + CUT
