"""What a query asks for: its words, what they probably stand for, and the tools that it names."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA

from gateway.search.glossary import SYNONYM_GROUPS, long_form
from gateway.search.lexicon import SHORTEST_GUESS, Flags, VisibleWords
from gateway.search.text import runs, stem, words
from gateway.search.word_vectors import Word, is_common, parts, word

_MOST_WORDS = 256  # distinct ones, that are read
_MOST_TERMS = 24
_MOST_REPEATS = 3
_MOST_GUESSES = 3
_GUESSED_UP_TO = 12  # words; a longer query says enough without its typos, and is slow enough already
_JOINED_WITHIN = 200  # characters
_RESPACED = 0.3  # the stress on two words joined, or on the parts of one
_SYNONYM = 0.7
_COMPLETION = 0.5

# A quotation, URL or path is an argument for the tool: its words say less, but its kind says something.
_IN_A_VALUE = 0.5
_KIND = 0.5
_VALUE = re.compile(r"""'(?<!\w')[^']{1,300}'(?!\w)|"[^"]{1,300}"|/[^\s/]*/\S+""")
_KINDS_OF_VALUE = {
    "url": re.compile(r"https?://|www\."),
    "email": re.compile(r"@(?<=\w@)\w+\.\w"),
    "file": re.compile(r"\.(?<=\w\.)(?:csv|docx?|jpg|json|log|md|pdf|png|pptx|py|txt|xlsx?|ya?ml|zip)\b"),
    "date": re.compile(r"-(?<=\d{4}-)\d\d?-\d"),
}

_SHORTEST_TYPO, _LONGEST_NAME = 3, 256  # letters
_IDENTIFIER = re.compile(r"\b(?=\w*(?:_|[-.]\w|[a-z][A-Z]))\w+(?:[-.]\w+)*")
_SEPARATORS = re.compile(r"[\W_]+")

_GROUPS = [set(map(stem, group)) for group in SYNONYM_GROUPS]
_SYNONYMS = {
    member: sorted({other for group in _GROUPS if member in group for other in group} - {member})
    for member in set().union(*_GROUPS)
}


class Term(NamedTuple):
    """One word of a query, with how much it counts and what would answer it."""

    word: Word
    stress: float
    rarity: float  # the inverse document frequency
    answers: dict[str, float]  # the stems that match, and how well


def terms(query: str, known: VisibleWords) -> list[Term]:
    found = []
    stresses = _stresses(query, known)
    # Of too many words, those go first that no tool has.
    for text in sorted(stresses, key=lambda text: not known.word_uses(text))[:_MOST_TERMS]:
        wanted = word(text)
        uses = known.stem_uses(wanted.stem)
        answers = dict.fromkeys(_SYNONYMS.get(wanted.stem, ()), _SYNONYM)
        if uses:
            answers[wanted.stem] = 1
        elif len(text) >= SHORTEST_GUESS:
            answers = dict.fromkeys(map(stem, known.completions(text)), _COMPLETION) | answers
        found.append(Term(wanted, stresses[text], math.log1p(known.tools / (uses + 0.5)), answers))
    return found


def _stresses(query: str, known: VisibleWords) -> dict[str, float]:
    counts = Counter(words(query))
    unquoted = set(words(_VALUE.sub(" ", query))) or counts
    guesses = _guesses(counts, known) if len(counts) <= _GUESSED_UP_TO else {}
    stresses: dict[str, float] = defaultdict(float)
    for text, times in islice(counts.items(), _MOST_WORDS):
        stress = min(times, _MOST_REPEATS) * (1 if text in unquoted else _IN_A_VALUE)
        for reading, share in (guesses.get(text) or dict.fromkeys([text, *long_form(text)], 1.0)).items():
            stresses[reading] += share * stress
    for kind, pattern in _KINDS_OF_VALUE.items():
        if pattern.search(query):
            stresses[kind] += _KIND
    for first, second in pairwise(runs(query[:_JOINED_WITHIN].casefold())):
        if known.word_uses(first + second) and min(len(first), len(second)) > 1:
            stresses.setdefault(first + second, _RESPACED)  # "check out"
    return stresses


def _guesses(texts: Collection[str], known: VisibleWords) -> dict[str, dict[str, float]]:
    """For each word that looks mistyped, its readings and their shares."""
    mistyped = islice((text for text in texts if _looks_mistyped(text, known)), _MOST_GUESSES)
    corrections = {text: known.correction(text) for text in mistyped}
    # Among words that all mean nothing, a near miss is chance unless it has every letter typed.
    wary = len(corrections) == len(texts) and None in corrections.values()
    guesses = {}
    for text, correction in corrections.items():
        if correction and (not wary or {*text} <= {*correction}):
            guesses[text] = {correction: 1.0}
        else:
            guesses[text] = {text: 1} | dict.fromkeys(parts(text), _RESPACED)
    return guesses


def _looks_mistyped(text: str, known: VisibleWords) -> bool:
    return (
        len(text) >= SHORTEST_GUESS
        and text.isalpha()
        and not known.word_uses(text)  # Most words stop here, which saves the rest.
        and not (is_common(text) or long_form(text) or known.stem_uses(stem(text)))
    )


class NameIndex:
    """Finds the tools of one index by their names, in any style or with one typo."""

    def __init__(self, names: Sequence[tuple[str, str]]) -> None:
        """Takes each tool's name, with and without the prefix."""
        self.names = names
        self._tools: dict[str, list[int]] = defaultdict(list)
        for tool, both in enumerate(names):
            for spelt in {*map(_spelling, both)} - {""}:
                self._tools[spelt].append(tool)
        self._buckets: dict[tuple[int, str, str], list[str]] = defaultdict(list)
        for spelt in self._tools:
            for bucket in _buckets(spelt, len(spelt)):
                self._buckets[bucket].append(spelt)

    def spelt(self, spelling: str) -> Sequence[int]:
        return self._tools.get(spelling, ())

    def one_edit_from(self, spelt: str) -> list[str]:
        if len(spelt) < _SHORTEST_TYPO:
            return []
        lengths = range(len(spelt) - 1, len(spelt) + 2)
        buckets = [self._buckets.get(bucket, []) for length in lengths for bucket in _buckets(spelt, length)]
        found = process.extract(spelt, list(chain(*buckets)), scorer=OSA.distance, score_cutoff=1, limit=None)
        return [near for near, _, _ in found]


class VisibleNames:
    """The names of the tools that one search may see. The tools that a query names come before all others."""

    def __init__(self, parts: Sequence[tuple[NameIndex, Flags]]) -> None:
        self._parts = parts

    def find(self, query: str) -> dict[int, int]:
        """The named tools, each with a rank from 1 up: the higher, the closer the query is to its name."""
        return dict.fromkeys(self._mentioned(query), 1) | self._named(query.strip())

    def _mentioned(self, query: str) -> list[int]:
        """Names among other words. Prose has `to-do` and `YouTube` too, so those must be spelt exactly."""
        return [
            tool
            for text in _IDENTIFIER.findall(query)
            for tool, names in self._spelt([_spelling(text)]).items()
            if "_" in text or text in names
        ]

    def _named(self, query: str) -> dict[int, int]:
        spelt = _spelling(query)
        tools = self._spelt([spelt])
        # Ordinary words are not taken for a mistyped name, and neither is a long text.
        if (
            not tools
            and _SHORTEST_TYPO <= len(spelt) < _LONGEST_NAME
            and not all(is_common(piece[:40]) for piece in query.casefold().split())
        ):
            tools = self._spelt([near for index, _ in self._parts for near in index.one_edit_from(spelt)])
        if not tools and "__" in query[:100] and " " not in query:  # A client adds prefixes of its own.
            return self._named(query.partition("__")[2][:200])
        return {tool: _closeness(query, *names) for tool, names in tools.items()}

    def _spelt(self, spellings: list[str]) -> dict[int, tuple[str, str]]:
        """The visible tools with these spellings: their positions among all the parts, and their names."""
        found: dict[int, tuple[str, str]] = {}
        start = 0
        for index, visible in self._parts:
            tools = [tool for spelling in spellings for tool in index.spelt(spelling) if visible[tool]]
            found |= {start + tool: index.names[tool] for tool in tools}
            start += len(visible)
        return found


def _buckets(spelt: str, length: int) -> list[tuple[int, str, str]]:
    """One edit leaves the first letter or the last as it was, so few names have to be compared."""
    return [(length, spelt[0], ""), (length, "", spelt[-1])]


def _closeness(query: str, name: str, short_name: str) -> int:
    return 2 + 4 * (query == name) + 2 * (query == short_name) + (_spelling(query) == _spelling(name))


def _spelling(name: str) -> str:
    """`read_file`, `Read-File` and `readFile` are all `readfile`."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())
