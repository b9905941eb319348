"""Finds skills for a query, with the same rankers as tools."""

import asyncio
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gateway.catalog.listing import Listing, Skill
from gateway.search.cache import Ranking, ranker
from gateway.search.interface import Index, Part, ToolText

MAX_FOUND = 3

_indexes: WeakKeyDictionary[Listing, dict[Ranking, Index]] = WeakKeyDictionary()


async def find_skills(
    listings: Sequence[Listing], visible: Sequence[Skill], query: str, ranking: Ranking
) -> list[Skill]:
    """Return the best of the visible skills, or none if even the best is a weak match."""
    shown, parts = set(visible), []
    listings = [each for each in listings if each.skills_searchable and not shown.isdisjoint(each.skills)]
    for listing in listings:
        if ranking not in (known := _indexes.setdefault(listing, {})):
            known[ranking] = await asyncio.to_thread(_index, listing, ranking)
        parts.append(Part(known[ranking], bytes(skill in shown for skill in listing.skills)))
    if not parts:
        return []
    positions, weak = ranker(ranking).rank(query, parts, MAX_FOUND)
    skills = [skill for listing in listings for skill in listing.skills]
    return [] if weak else [skills[position] for position in positions]


def _index(listing: Listing, ranking: Ranking) -> Index:
    texts = [
        ToolText(skill.name, skill.name, listing.upstream, "", "", skill.description, b"{}")
        for skill in listing.skills
    ]
    return ranker(ranking).combine([ranker(ranking).prepare(texts)])
