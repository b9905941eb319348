"""What a query asks for: its words, what they probably stand for, and which words answer them."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from gateway.search.glossary import long_form, synonyms
from gateway.search.lexicon import Lexicon, Visible
from gateway.search.model import Word, is_common, parts, word
from gateway.search.text import runs, stem, words

_MOST_WORDS = 256  # distinct ones, that are read
_MOST_TERMS = 24
_MOST_REPEATS = 3
_MOST_GUESSES = 3
_SHORTEST_GUESS = 4  # letters; a shorter word is near too many others
_JOINED_WITHIN = 200  # characters
_FADING = 0.05  # with each word: a request says what it wants first, and the particulars later
_DOUBT = 0.1  # in a correction, for each other word: a long query is likelier to hold rare words
_RESPACED = 0.3  # the stress on two words joined, or on the parts of one
_SYNONYM = 0.7
_COMPLETION = 0.5


@dataclass(frozen=True, slots=True)
class Term:
    word: Word
    stress: float
    rarity: float  # the inverse document frequency
    answers: dict[str, float]  # the catalog's words that match, and how well


def terms(query: str, lexicon: Lexicon, visible: Visible) -> list[Term]:
    tools = np.count_nonzero(visible.tools)
    found = []
    stresses = _stresses(query, lexicon, visible)
    # Of too many words, those go first that no tool has.
    for text in sorted(stresses, key=lambda text: not lexicon.uses([text], visible))[:_MOST_TERMS]:
        wanted = word(text)
        forms = lexicon.forms(wanted.stem)
        uses = lexicon.uses(forms, visible)
        completions = lexicon.completions(text) if not uses and len(text) >= _SHORTEST_GUESS else []
        answers = (
            dict.fromkeys(completions, _COMPLETION)
            | dict.fromkeys(lexicon.forms(*synonyms(wanted.stem)), _SYNONYM)
            | dict.fromkeys(forms, 1.0)
        )
        found.append(Term(wanted, stresses[text], math.log1p(tools / (uses + 0.5)), answers))
    return found


def _stresses(query: str, lexicon: Lexicon, visible: Visible) -> dict[str, float]:
    counts = Counter(words(query))
    stresses: dict[str, float] = defaultdict(float)
    mistyped = [*islice((text for text in counts if _looks_mistyped(text, lexicon, visible)), _MOST_GUESSES)]
    for place, (text, times) in enumerate(islice(counts.items(), _MOST_WORDS)):
        readings = dict.fromkeys([text, *long_form(text)], 1.0)
        if text in mistyped:
            if correction := lexicon.correction(text, visible):
                trust = 1 / (1 + _DOUBT * (len(counts) - 1))
                readings = {correction: trust, text: 1 - trust}
            else:
                readings |= dict.fromkeys(parts(text), _RESPACED)
        for reading, share in readings.items():
            stresses[reading] += share * min(times, _MOST_REPEATS) / (1 + _FADING * place)
    for first, second in pairwise(runs(query[:_JOINED_WITHIN].casefold())):
        if min(len(first), len(second)) > 1 and lexicon.uses([first + second], visible):
            stresses.setdefault(first + second, _RESPACED)  # "check out"
    return {text: stress for text, stress in stresses.items() if stress}


def _looks_mistyped(text: str, lexicon: Lexicon, visible: Visible) -> bool:
    return (
        len(text) >= _SHORTEST_GUESS
        and text.isalpha()
        and not (lexicon.uses(lexicon.forms(stem(text)), visible) or is_common(text) or long_form(text))
    )
