"""What a query asks for, read from its words."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

from conversational.clock import Clock
from conversational.inputs import storable
from conversational.recall.dates import Period, periods_in
from conversational.recall.passages import passage_spans
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.terms import is_pleasantry, is_unspaced, terms_in, terms_of, word_set, words_of
from conversational.records import Record

_MAX_TERMS = 48
_CONTEXT_TERMS = 16
CONTEXT_WEIGHT = 0.5

_POINTS_BACK = word_set("there it its that this those these they them their he him his she her one ones same else")
_CARRIES_ON = word_set("it still again back next finish continue last left were yesterday")
_PAST = word_set("did was were had been when first before ago used")
_ASKS_FOR_A_FACT = word_set("what whats who whos when where which why how is are does did explain define")
_PERSONAL = word_set("i im ive me my mine we our us should recommend suggest best good nice nearby tonight")
_OPENS_FOLLOW_UP = re.compile(r"\W*(and|but|also|so|what about|how about)\b")
_ASKS_ASSISTANT = re.compile(
    r"\b(did you|had you|your (suggestion|recommendation|advice|answer|idea)s?|"
    r"you('ve| have)? (said|told|gave|wrote|suggested|recommended|mentioned|proposed|explained|listed))\b"
)
# Verbs of the conversation itself. They say nothing about its subject.
TALK = word_set("talk discuss say said tell told mention chat ask rememb remind recal happen pleas")
# Words that a question about a time, or a request to carry on, can have without naming a subject.
_NO_SUBJECT = TALK | set(
    terms_in("""conversation session thing topic subject cover work go went get got help recap summarise summarize
    summary give quick everything anything exactly im back let lets shall ready last time left stop stopped earlier
    yesterday today day continue finish want need ever came come speak spoke""")
)
_CARRY_ON = re.compile(
    r"\b(?:(?:leave|left) (?:it |things )?off|where (?:were we|was i)|where (?:did|had) we (?:get to|stop|got to)|"
    r"what (?:were we|was i) (?:just )?(?:do|work|talk|discuss|in the middle of|up to)\w*|"
    r"last (?:thing|time|conversation|chat|session)|(?:previous|latest) (?:conversation|chat|session)|"
    r"pick (?:\w+ )?(?:back )?up (?:where|from|again)|"
    r"pick (?:it|this|that|things) (?:back )?up|back to (?:it|where we were)|where we (?:were|stopped)|"
    r"(?P<bare>continue|carry on|keep going|resume\b(?<!my resume)))\b"
)
_THE_START = re.compile(
    r"\b(?:very )?(?:first|earliest) (?:ever )?(?:conversation|chat|session|thing|message|time we)s?\b"
)


@dataclass(frozen=True)
class Query:
    """A query as the ranker sees it. `context` is the turn before it, if it is a follow-up."""

    words: list[str]
    # The query's own terms weigh 1; those lent by the turn before it weigh less.
    terms: dict[str, float]
    phrases: set[tuple[str, str]]
    # Terms that count only letter for letter: codes, numbers, and words in scripts that the embedder may not know.
    literals: set[str]
    periods: list[Period]
    clock: Clock
    # It asks what was said at some time, and names no subject: in its periods, or in the first sitting.
    only_a_date: bool
    about_the_start: bool
    about_now: bool
    # It has a word such as "it", "still" or "again", which leans on something said before.
    points_back: bool
    # Whether its answer can depend on who asks, as that of a question of general knowledge cannot.
    is_personal: bool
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


def asks_to_carry_on(text: str, *, in_mid_sitting: bool = False) -> bool:
    """Whether the text asks to go on from last time, and names no subject. In mid-sitting, "continue" does not."""
    found = [match for match in _CARRY_ON.finditer(text.lower()) if not (in_mid_sitting and match["bare"])]
    return bool(found) and _names_no_subject(_CARRY_ON.sub(" ", text.lower()))


def _names_no_subject(text: str, names: Collection[str] = ()) -> bool:
    words = [word for word in words_of(text) if not is_pleasantry([word])]
    return all(term in _NO_SUBJECT or term in names for term in _terms(words))


def read_query(text: str, corpus: Corpus, clock: Clock, last_turn: Sequence[Record] = ()) -> Query:
    words = words_of(text)
    speakers = {name: number for name, number in corpus.names.items() if _is_named(name, text, words)}
    # A speaker's name is seldom in their own messages, and often in the other's.
    names = {term for name in speakers for term in terms_in(name)}
    everything = [term for term in _terms(words) if term not in names]
    sequence = [term for term in everything if term not in TALK] or everything or list(names)
    terms = dict.fromkeys(sequence[:_MAX_TERMS], 1.0)
    literals = {term for term in terms if (term.isdigit() and len(term) > 2) or not term.isascii()}

    first, last = (datetime.fromtimestamp(at, UTC).year for at in (corpus["at"].min(), corpus["at"].max()))
    periods, undated = periods_in(text, clock.now().replace(tzinfo=UTC), range(max(first, last - 50), last + 1))
    about_the_start = bool(_THE_START.search(undated)) and _names_no_subject(_THE_START.sub(" ", undated))
    context = last_turn if _is_follow_up(text, words, len(terms)) else ()
    lent = [term for record in reversed(context) for term in terms_in(record.text[:400])]
    for term in list(dict.fromkeys(lent))[:_CONTEXT_TERMS]:
        terms.setdefault(term, CONTEXT_WEIGHT)
    return Query(
        words=words,
        terms=terms,
        phrases=set(pairwise(sequence[:_MAX_TERMS])),
        literals=literals.intersection(terms_in(undated)) if periods else literals,
        periods=periods,
        clock=clock,
        only_a_date=about_the_start or (bool(periods) and _names_no_subject(undated, names)),
        about_the_start=about_the_start,
        about_now=not periods and _PAST.isdisjoint(words),
        is_personal=words[:1] != [] and (words[0] not in _ASKS_FOR_A_FACT or not _PERSONAL.isdisjoint(words)),
        points_back=not _CARRIES_ON.isdisjoint(words),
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
