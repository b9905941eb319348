"""``search_tools``: the best tools for a query, in as few bytes as let the model choose one and call it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Protocol

from msgspec import Raw

from gateway.catalog.catalog import Catalog
from gateway.catalog.tools import Tool
from gateway.metatools.definitions import DEFAULT_LIMIT, InvalidInput, Search
from gateway.metatools.entries import entry, expanded, one_line, shortened_entry
from gateway.metatools.envelope import answer, invalid
from gateway.protocol.codec import Json, clip, encode
from gateway.search.cache import Found

# The default answer, in bytes. The tools that are shown whole get their share first, and `more` the rest.
_ANSWER = 4000
_TOOLS = 2300
_LARGEST_WHOLE_TOOL = 5000
_LEAST_MORE = 1200
_LINES, _CANDIDATES = 6, 100  # tools
# Additions to any answer, in bytes. A search within one server shows more of that server's instructions.
_INSTRUCTIONS, _ONE_SERVERS_INSTRUCTIONS = 500, 4000
_SERVERS = _SKILLS = 1000
_SHORTEST_ENTRY = 200

_WEAK = "No tool matches well. Name an operation, or browse one of these with server."
_NAME = re.compile(r"[\w-]+")
_TOPIC = re.compile(r"[A-Za-z][a-z]{3,}")
_NO_TOPICS = {"list", "create", "update", "delete", "remove", "from", "with"}


class Searchable(Protocol):
    """What a search needs of a caller's view."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def searched(self) -> Mapping[str, str]:
        """The upstreams that are behind the meta-tools, with their descriptions."""

    async def find(self, query: str, server: str, count: int) -> Found:
        """Raises ``InvalidInput`` for a server that is not there."""

    async def find_skills(self, query: str, server: str) -> list[Json]:
        """The name, description and URI of the few skills that match best."""

    def unavailable(self) -> dict[str, str]: ...

    def links_to_connect(self) -> dict[str, str]: ...


class _Answer:
    """Collects the members of an answer, and knows how many bytes are left for more."""

    def __init__(self, limit: int) -> None:
        self.tools: list[Raw] = []
        self.body: Json = {"ok": True, "tools": self.tools, "hasMore": False}
        self._limit = limit

    @property
    def size(self) -> int:
        return len(encode(self.body))

    @property
    def room(self) -> int:
        return self._limit - self.size

    def add(self, key: str, items: Iterable[Any], budget: int, kind: type = list) -> int:
        """Add a list, or an object from pairs, with as many of the items as fit. Returns their number."""
        room, kept = min(budget, self.room - len(key) - len(',"":[]')), []
        for item in items:
            if (room := room - len(encode(item)) - 1) < -1:
                break
            kept.append(item)
        if kept:
            self.body[key] = kind(kept)
        return len(kept)


async def search_tools(
    arguments: Any, view: Searchable, limit: int, on_weak: Callable[[str, str | None], None] | None = None
) -> Json:
    """``on_weak`` is told the query and the best tool's name when no tool matches well."""
    try:
        search = Search.read(arguments)
        if search.expand:
            return await _expand(search, view, limit)
        is_default = not search.model_fields_set & {"limit", "detail"}
        count = _CANDIDATES if is_default else search.limit
        found, weak = await view.find(search.query, search.server, search.offset + count + 1)
        skills = [] if search.offset else await view.find_skills(search.query, search.server)
    except InvalidInput as error:
        return invalid(error, limit)
    if weak and on_weak and not search.offset:
        on_weak(search.query, found[0].name if found else None)
    found, made = found[search.offset :], _Answer(limit)
    links = view.links_to_connect()
    down = [name for name in view.unavailable() if name not in links]
    made.add("unavailable", down, min(limit // 2, made.room - _SHORTEST_ENTRY * bool(found)))
    made.add("connect", links.items(), made.room // 2, dict)
    words = set(_NAME.findall(search.query))
    if is_default:
        _add_best(made, found, words, most=1 if weak else DEFAULT_LIMIT)
    else:
        _add_all(made, found, search)
    shown, rest = found[: len(made.tools)], found[len(made.tools) :]
    made.body["hasMore"] = bool(rest)
    if weak and made.room > 2 * len(_WEAK):
        made.body["weak"] = _WEAK
        made.add("servers", _purposes(view), _SERVERS, dict)
    elif search.detail != "brief":
        _add_instructions(
            made, view.catalog, shown, _ONE_SERVERS_INSTRUCTIONS if search.server else _INSTRUCTIONS
        )
    made.add("skills", skills, _SKILLS)
    # A model that asks for tools by their names has already chosen.
    if is_default and not (words and words <= {tool.name for tool in shown}):
        lines = (one_line(tool) if place < _LINES else tool.name for place, tool in enumerate(rest))
        made.add("more", lines, max(_ANSWER - made.size, _LEAST_MORE))
    return answer(encode(made.body), True)


def _add_best(made: _Answer, found: list[Tool], words: set[str], most: int) -> None:
    """Show the first tool, those that the query names, and the next ones while they are within the budget."""
    spent = 0
    for tool in found[:most]:
        is_due = not made.tools or tool.name in words
        text, room = entry(tool, "full", with_returns=True), made.room - bool(made.tools)
        if is_due and len(text) > min(room, _LARGEST_WHOLE_TOOL):
            text = shortened_entry(tool, "full", min(room, _TOOLS))
        spent += len(text)
        if len(text) > room or (spent > _TOOLS and not is_due):
            break
        made.tools.append(Raw(text))


def _add_all(made: _Answer, found: list[Tool], search: Search) -> None:
    """Show as many whole tools as were asked for and fit. If the first does not fit, it is shortened."""
    room = made.room + 1
    for tool in found[: search.limit]:
        text = entry(tool, search.detail)
        more_follow = len(made.tools) + 1 < len(found)  # "true" is a byte shorter than "false".
        if (room := room - len(text) - 1) + more_follow < 0:
            break
        made.tools.append(Raw(text))
    if found and not made.tools:
        made.tools.append(Raw(shortened_entry(found[0], search.detail, min(made.room, _LARGEST_WHOLE_TOOL))))


def _add_instructions(made: _Answer, catalog: Catalog, shown: list[Tool], budget: int) -> None:
    upstreams = dict.fromkeys(tool.upstream for tool in shown)
    texts = {name: text for name in upstreams if (text := catalog.instructions(name))}
    share = min(budget, made.room - 100) // max(len(texts), 1)
    ending = "… (search with server for more)" if budget == _INSTRUCTIONS else "…"
    if share > 2 * len(ending):
        cut = [
            (name, text if clip(text, share) == text else clip(text, share) + ending)
            for name, text in texts.items()
        ]
        made.add("instructions", cut, made.room, dict)


def _purposes(view: Searchable) -> list[tuple[str, str]]:
    """What each server is for. One that has no description is described by words from its tools' names."""
    servers = dict(islice(view.searched.items(), _SERVERS // 10))
    share = max(_SERVERS // max(len(servers), 1) - 20, 0)

    def topics(upstream: str) -> str:
        names = " ".join(tool.short_name for tool in view.catalog.searchable_in(upstream)[:100])
        found = [word.lower() for word in _TOPIC.findall(names)]
        # A plural counts as its singular only if that occurs too, so that `status` stays a word.
        singulars = {f"{word}s": word for word in found}
        words = Counter(singulars.get(word, word) for word in found)
        return ", ".join(
            [word for word, _ in words.most_common(15) if word not in {*_NO_TOPICS, upstream}][:7]
        )

    return [(name, clip(text or topics(name), share) if share else "") for name, text in servers.items()]


async def _expand(search: Search, view: Searchable, limit: int) -> Json:
    name, _, pointer = search.expand.partition("#")
    await view.find("", "", 0)  # This waits for upstreams that are still starting.
    if (tool := view.catalog.tools.get(name)) is None or not tool.searchable:
        raise InvalidInput(f"expand: there is no tool named [{name[:100]}]", Search.shape)
    return answer(expanded(tool, pointer, search.offset, limit), True)
