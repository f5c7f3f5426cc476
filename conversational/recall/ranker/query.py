"""What a query asks for, read from its words."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

from conversational.inputs import storable
from conversational.recall.dates import Period, periods_in
from conversational.recall.passages import passage_spans
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.terms import is_unspaced, terms_of, word_set, words_of
from conversational.records import Record

_MAX_TERMS = 48
_CONTEXT_TERMS = 16
CONTEXT_WEIGHT = 0.5

_POINTS_BACK = word_set("there it its that this those these they them their he him his she her one ones same else")
_PAST = word_set("did was were had when first before ago used")
_OPENS_FOLLOW_UP = re.compile(r"\W*(and|but|also|so|what about|how about)\b")
_ASKS_ASSISTANT = re.compile(
    r"\b(did you|had you|your (suggestion|recommendation|advice|answer|idea)s?|"
    r"you('ve| have)? (said|told|gave|wrote|suggested|recommended|mentioned|proposed|explained|listed))\b"
)
# Verbs of the conversation itself. They say nothing about its subject.
_TALK = word_set("talk discuss say said tell told mention chat ask rememb remind recal happen pleas")


@dataclass(frozen=True)
class Query:
    words: list[str]
    # The query's own terms weigh 1; those lent by the turn before it weigh less.
    terms: dict[str, float]
    phrases: set[tuple[str, str]]
    # Terms that count only letter for letter: codes, numbers, and words in scripts that the embedder may not know.
    literals: set[str]
    periods: list[Period]
    only_a_date: bool
    about_now: bool
    speakers: list[int]
    # The query without the speakers' names, if it has any. They are in every message's embedded text.
    subject: str
    asks_assistant: bool
    context: Sequence[Record]


def gist(text: str) -> str:
    """The text to search with. In a long message, the request is at its start or its end."""
    text = storable(text if len(text) < 4000 else f"{text[:2000]} {text[-2000:]}")
    spans = passage_spans(text)
    if len(spans) == 1:
        return text
    half = spans[0][1] // 2
    return f"{text[:half]} {text[-half:]}"


def read_query(text: str, corpus: Corpus, last_turn: Sequence[Record] = ()) -> Query:
    words = words_of(text)
    speakers = {name: number for name, number in corpus.names.items() if _is_named(name, text, words)}
    # A speaker's name is seldom in their own messages, and often in the other's.
    names = {term for name in speakers for term in _terms(words_of(name))}
    everything = [term for term in _terms(words) if term not in names]
    sequence = [term for term in everything if term not in _TALK] or everything or list(names)
    terms = dict.fromkeys(sequence[:_MAX_TERMS], 1.0)
    literals = {term for term in terms if (term.isdigit() and len(term) > 2) or not term.isascii()}

    first, last = (datetime.fromtimestamp(at, UTC).year for at in (corpus["at"].min(), corpus["at"].max()))
    periods, undated = periods_in(text, datetime.now(UTC), range(max(first, last - 50), last + 1))
    context = last_turn if _is_follow_up(text, words, len(terms)) else ()
    lent = [term for record in reversed(context) for term in _terms(words_of(record.text[:400]))]
    for term in list(dict.fromkeys(lent))[:_CONTEXT_TERMS]:
        terms.setdefault(term, CONTEXT_WEIGHT)
    return Query(
        words=words,
        terms=terms,
        phrases=set(pairwise(sequence[:_MAX_TERMS])),
        literals=literals.intersection(_terms(words_of(undated))) if periods else literals,
        periods=periods,
        only_a_date=bool(periods) and set(_terms(words_of(undated))) <= _TALK | names,
        about_now=not periods and _PAST.isdisjoint(words),
        speakers=list(speakers.values()),
        subject=_without(speakers, text),
        asks_assistant=_ASKS_ASSISTANT.search(text.lower()) is not None,
        context=context,
    )


def _terms(words: Sequence[str]) -> list[str]:
    return [term for word in words for term in terms_of(word)]


def _without(names: Collection[str], text: str) -> str:
    parts = "|".join(re.escape(part) for name in names for part in name.split())
    return re.sub(rf"\b({parts})(['’]s)?\b", "", text, flags=re.IGNORECASE).strip() if parts else ""


def _is_named(name: str, text: str, words: Sequence[str]) -> bool:
    """A capital tells a person from a word: an agent may well be named `weather`."""
    parts = words_of(name)
    if not parts or parts[0] not in words or not terms_of(parts[0]):
        return False
    return not name[0].islower() or parts[0].capitalize() in text


def _is_follow_up(text: str, words: Sequence[str], terms: int) -> bool:
    if is_unspaced(text) or len(words) > 10 or terms > 3:
        return False
    return not terms or not _POINTS_BACK.isdisjoint(words) or _OPENS_FOLLOW_UP.match(text.lower()) is not None
