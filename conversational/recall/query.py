"""What a query asks for, read from its words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from conversational.clock import Clock
from conversational.inputs import storable
from conversational.recall.catalog import Catalog
from conversational.recall.dates import Calendar, Period, periods_in
from conversational.recall.languages import FIRST_PERSON, QUESTION_MARKS, STOP_WORDS, TALK
from conversational.recall.passages import passage_spans
from conversational.recall.terms import ENGLISH, hashed, language_of, languages_by_script, terms_of, words_of
from conversational.recall.wording import Intent, intent_of, traits_of
from conversational.records import Record

# What the turn before a follow-up weighs, beside the follow-up itself.
CONTEXT_WEIGHT = 0.5

_MAX_TERMS, _CONTEXT_TERMS, _CONTEXT_CHARS = 48, 16, 400
_FOLLOWS_UP, _FOLLOW_UP_TERMS = 0.1, 4
_MOST_YEARS = 50


class Term(NamedTuple):
    """One word of a query, with the hash of its stem in each of the scope's languages."""

    hashes: frozenset[int]
    weight: float
    # Whether it counts only letter for letter: a code, a number, or a word in a script that an embedder may not know.
    is_literal: bool


@dataclass(frozen=True)
class Query:
    """A query as one catalog's ranker sees it."""

    text: str
    words: list[str]
    terms: list[Term]
    intent: Intent
    is_only_polite: bool
    periods: list[Period]
    clock: Clock
    # The hashes of the names of the speakers that it names, and its text without them.
    speakers: list[int]
    subject: str
    # The turn before it, if it is a follow-up.
    context: Sequence[Record]

    @property
    def sets_a_task(self) -> float:
        """How likely it is to set a task or to tell something, rather than to ask for what was said."""
        return self.intent.advice + self.intent.tell

    @property
    def is_personal(self) -> bool:
        """Whether its answer can depend on who asks, as that of a question of general knowledge cannot."""
        if self.intent.general + self.intent.polite > 0.25:
            return False
        return self.sets_a_task + self.intent.whole > 0.6 or not FIRST_PERSON.isdisjoint(self.words)


def gist(text: str) -> str:
    """The text to search with. In a long message, the request is at its start or its end."""
    text = storable(text if len(text) < 4000 else f"{text[:2000]} {text[-2000:]}")
    spans = passage_spans(text)
    if len(spans) == 1:
        return text.strip()
    half = spans[0][1] // 2
    return f"{text[:half]} {text[-half:]}".strip()


def load_models() -> None:
    """Do once, when a memory is opened, what a process's first query would otherwise wait for."""
    periods_in("1", [ENGLISH], Calendar(datetime.now(UTC), [], looks_back=False))
    intent_of("", [])
    traits_of("", [])


def read_query(text: str, catalog: Catalog, clock: Clock, last_turn: Sequence[Record] = ()) -> Query:
    words = words_of(text)
    intent, language = intent_of(text, words), language_of(words)
    periods, undated = periods_in(text, _date_languages(words, language, catalog), _calendar(catalog, clock, intent))

    # A speaker's name is seldom in their own messages, and often in the other's.
    speakers, names = _speakers(text, words, catalog)
    stop_words = STOP_WORDS[language] | STOP_WORDS[catalog.layout.main_language]
    content = [word for word in words if word not in stop_words]
    own = [word for word in content if word not in TALK and word not in names] or content
    languages = list(dict.fromkeys([language, *catalog.layout.languages]))
    dated = set(words).difference(words_of(undated)) if periods else set()
    terms = _terms(own, languages, 1.0, dated)[:_MAX_TERMS]

    traits = traits_of(text, words)
    follows_up = intent.followup > _FOLLOWS_UP or not terms or (traits.back > 0 and len(terms) <= _FOLLOW_UP_TERMS)
    context = last_turn if follows_up else ()
    lent = [word for record in reversed(context) for word in words_of(record.text[:_CONTEXT_CHARS])]
    lent = [word for word in lent if word not in stop_words]
    known = {term.hashes for term in terms}
    terms += [term for term in _terms(lent, languages, CONTEXT_WEIGHT, set(lent)) if term.hashes not in known][
        :_CONTEXT_TERMS
    ]
    is_only_polite = len(text) < 60 and not text.endswith(QUESTION_MARKS) and traits.polite > 0
    is_only_polite = is_only_polite and not any(map(str.isdigit, text))
    subject = re.sub(rf"\b({'|'.join(names)})(['’]s)?\b", "", text, flags=re.IGNORECASE).strip() if names else ""
    return Query(text, words, terms, intent, is_only_polite, periods, clock, speakers, subject, context)


def _terms(words: Sequence[str], languages: Sequence[str], weight: float, never_literal: set[str]) -> list[Term]:
    terms: dict[frozenset[int], Term] = {}
    for word in dict.fromkeys(words):
        if word.isalpha():
            stems = [stem for language in languages for stem in terms_of([word], language)]
            spellings = [(word, stems)] if stems else []
        else:  # A code's parts are terms of their own.
            spellings = [(part, [part]) for part in terms_of([word], ENGLISH)]
        for spelling, stems in spellings:
            is_literal = word not in never_literal and (
                not spelling.isascii() or (not spelling.isalpha() and len(spelling) > 2)
            )
            terms.setdefault(frozenset(hashed(stems)), Term(frozenset(hashed(stems)), weight, is_literal))
    return list(terms.values())


def _speakers(text: str, words: Sequence[str], catalog: Catalog) -> tuple[list[int], set[str]]:
    """Those whom it names, and the words that do. A capital tells a person from an agent named `weather`."""
    speakers, names = [], set()
    word_of = dict(zip(hashed(words), words, strict=True)) if catalog.layout.names else {}
    for name, (surname, is_capitalised) in catalog.layout.names.items():
        word = word_of.get(name)
        if word and word not in STOP_WORDS[ENGLISH] and (is_capitalised or word.capitalize() in text):
            speakers.append(name)
            names |= {word, word_of.get(surname, word)}
    return speakers, names


def _date_languages(words: Sequence[str], language: str, catalog: Catalog) -> list[str]:
    """Not all of them, since the German "hier" is the French for yesterday."""
    if by_script := languages_by_script(words):
        return [*by_script, ENGLISH]
    if language != ENGLISH or not STOP_WORDS[ENGLISH].isdisjoint(words):
        return [language]
    likely = [name for name, stop_words in STOP_WORDS.items() if not stop_words.isdisjoint(words)]
    return list(
        dict.fromkeys([ENGLISH, *catalog.layout.languages, *(likely or (STOP_WORDS if len(words) <= 3 else ()))])
    )


def _calendar(catalog: Catalog, clock: Clock, intent: Intent) -> Calendar:
    today = clock.now().replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=UTC)
    times = catalog.messages["at"]
    first, last = (datetime.fromtimestamp(at, UTC).year for at in (times.min(), times.max()))
    looks_back = intent.period + intent.fact + intent.assistant + intent.whole > 0.5
    return Calendar(today, range(max(first, last - _MOST_YEARS), last + 1), looks_back)
