"""The one way that queries and tools are cut into words."""

import functools
import re
import unicodedata

_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_RUN = re.compile(rf"[{_CJK}]+|[^\W_{_CJK}]{{1,40}}")
_CJK_RUN = re.compile(rf"[{_CJK}]")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

STOP_WORDS = frozenset(
    """a about also am an and any are as at be been being but by can could did do does e for from g had has
    have he her here him his how i if in into is it its just ll m may me might must my of on or our please re s
    shall she should so some such t than that the their them then there these they this those to us ve very was
    we were what when where whether which while who whom why will with would you your""".split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    return [word for run in _RUN.findall(unicodedata.normalize("NFKC", text)) for word in _split(run)]


@functools.lru_cache(maxsize=16384)
def _split(run: str) -> tuple[str, ...]:
    if _CJK_RUN.match(run):
        return (*run, *(run[at : at + 2] for at in range(len(run) - 1)))
    parts = _HUMP.split(run)
    if len(parts) > 1:
        parts.append(run)
    return tuple(word for part in parts if (word := part.casefold()) not in STOP_WORDS)
