"""What a query asks for: its words, what they probably stand for, and which words answer them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from gateway.search.glossary import long_form, synonyms
from gateway.search.lexicon import SHORTEST_GUESS, Lexicon, Visible
from gateway.search.model import Word, is_common, parts, word
from gateway.search.text import runs, stem, words

_MOST_WORDS = 256  # distinct ones, that are read
_MOST_TERMS = 24
_MOST_REPEATS = 3
_MOST_GUESSES = 3
_GUESSED_UP_TO = 12  # words; a longer query says enough without its typos, and is slow enough already
_JOINED_WITHIN = 200  # characters
_FADING = 0.05  # with each word: a request says what it wants first, and the particulars later
_DOUBT = 0.1  # in a correction, for each other word: a long query is likelier to hold rare words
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


class Term(NamedTuple):
    word: Word
    stress: float
    rarity: float  # the inverse document frequency
    answers: dict[str, float]  # the stems that match, and how well


def terms(query: str, lexicon: Lexicon, visible: Visible) -> list[Term]:
    tools = int(np.count_nonzero(visible.tools))
    found = []
    stresses = _stresses(query, lexicon, visible)
    # Of too many words, those go first that no tool has.
    for text in sorted(stresses, key=lambda text: not lexicon.word_uses(text, visible))[:_MOST_TERMS]:
        wanted = word(text)
        uses = lexicon.stem_uses(wanted.stem, visible)
        answers = dict.fromkeys(synonyms(wanted.stem), _SYNONYM)
        if uses:
            answers[wanted.stem] = 1
        elif len(text) >= SHORTEST_GUESS:
            answers = dict.fromkeys(map(stem, lexicon.completions(text, visible)), _COMPLETION) | answers
        found.append(Term(wanted, stresses[text], math.log1p(tools / (uses + 0.5)), answers))
    return found


def _stresses(query: str, lexicon: Lexicon, visible: Visible) -> dict[str, float]:
    counts = Counter(words(query))
    unquoted = set(words(_VALUE.sub(" ", query))) or counts
    guesses = _guesses(counts, lexicon, visible) if len(counts) <= _GUESSED_UP_TO else {}
    stresses: dict[str, float] = defaultdict(float)
    for place, (text, times) in enumerate(islice(counts.items(), _MOST_WORDS)):
        stress = min(times, _MOST_REPEATS) / (1 + _FADING * place) * (1 if text in unquoted else _IN_A_VALUE)
        for reading, share in (guesses.get(text) or dict.fromkeys([text, *long_form(text)], 1.0)).items():
            stresses[reading] += share * stress
    for kind, pattern in _KINDS_OF_VALUE.items():
        if pattern.search(query):
            stresses[kind] += _KIND
    for first, second in pairwise(runs(query[:_JOINED_WITHIN].casefold())):
        if lexicon.word_uses(first + second, visible) and min(len(first), len(second)) > 1:
            stresses.setdefault(first + second, _RESPACED)  # "check out"
    return {text: stress for text, stress in stresses.items() if stress}


def _guesses(texts: Collection[str], lexicon: Lexicon, visible: Visible) -> dict[str, dict[str, float]]:
    """For each word that looks mistyped, its readings and their shares."""
    mistyped = islice((text for text in texts if _looks_mistyped(text, lexicon, visible)), _MOST_GUESSES)
    corrections = {text: lexicon.correction(text, visible) for text in mistyped}
    # Among words that all mean nothing, a near miss is chance unless it has every letter typed.
    wary = len(corrections) == len(texts) and None in corrections.values()
    trust = 1 / (1 + _DOUBT * (len(texts) - 1))
    guesses = {}
    for text, correction in corrections.items():
        if correction and (not wary or {*text} <= {*correction}):
            guesses[text] = {correction: trust, text: 1 - trust}
        else:
            guesses[text] = {text: 1} | dict.fromkeys(parts(text), _RESPACED)
    return guesses


def _looks_mistyped(text: str, lexicon: Lexicon, visible: Visible) -> bool:
    return (
        len(text) >= SHORTEST_GUESS
        and text.isalpha()
        and not lexicon.word_uses(text, visible)  # Most words stop here, which saves the rest.
        and not (is_common(text) or long_form(text) or lexicon.stem_uses(stem(text), visible))
    )
