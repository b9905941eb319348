"""Suggestions for a tool name that is not in the catalog."""

from collections.abc import Sequence

_LONGEST_NAME = 128
_LEAST_LIKENESS = 65  # in percent


def nearest_names(name: str, names: Sequence[str], count: int = 3) -> list[str]:
    """The names that an unknown one may have meant, nearest first. Its prefix may be wrong or missing."""
    from rapidfuzz import fuzz, process, utils

    def likeness(wanted: str, among: Sequence[str]) -> dict[int, float]:
        found = process.extract(
            wanted,
            among,
            scorer=fuzz.ratio,
            processor=utils.default_process,
            score_cutoff=_LEAST_LIKENESS,
            limit=50 + count,
        )
        return {at: score for _, score, at in found}

    name = name[:_LONGEST_NAME]
    whole = likeness(name, names)
    short = likeness(name.rpartition("__")[2], [known.rpartition("__")[2] for known in names])
    ranked = sorted(
        (-max(both := (whole.get(at, 0), short.get(at, 0))), -min(both), at) for at in whole | short
    )
    return [names[at] for *_, at in ranked[:count]]
