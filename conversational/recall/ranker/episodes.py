"""Hits that are chosen by when they were said: a spread over a stretch of time, or the end of the last sitting."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Rows
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.meaning import Meaning
from conversational.recall.ranker.query import Query, asks_to_carry_on
from conversational.recall.ranker.ranking import Found
from conversational.recall.terms import is_pleasantry, terms_in, words_of
from conversational.recall.tokens import shorten

# Being from the right time makes a message related, and no more.
SIMILARITY = 0.5
LAST_SITTING = "end of the last sitting"

_MOST_CONSIDERED = 200
_EXCERPT_TOKENS = 200


def spread(corpus: Corpus, query: Query, hidden: NDArray[np.bool_], limit: int) -> list[int]:
    """Rows from the time asked about. Its sittings take turns, and each offers first what opens a new subject."""
    if query.about_the_start:
        inside = corpus.sitting == corpus.sitting[np.lexsort((corpus["seq"], corpus["at"]))[0]]
    else:
        inside, times = np.zeros(len(corpus), bool), query.clock.local_times(corpus["at"], corpus["offset"])
        for start, end in query.periods:
            inside |= (times >= query.clock.comparable(start)) & (times < query.clock.comparable(end))
    inside &= ~hidden
    if len(query.speakers) == 1:
        inside &= corpus["name"] == query.speakers[0]
    # The user's messages name the subjects. The replies take any places that are left.
    leading = inside & (corpus["by_user"] != query.asks_assistant)
    chosen = _spread(corpus, leading.nonzero()[0], limit)
    return chosen + _spread(corpus, (inside & ~leading).nonzero()[0], limit - len(chosen))


def _spread(corpus: Corpus, rows: Rows, limit: int) -> list[int]:
    sittings = np.unique(corpus.sitting[rows])
    sittings = sittings[_evenly(len(sittings), limit)]
    offers = [_by_novelty(corpus, rows[corpus.sitting[rows] == sitting]) for sitting in sittings]
    return [row for turn in zip_longest(*offers) for row in turn if row is not None][:limit]


def _evenly(size: int, most: int) -> Rows:
    return np.unique(np.linspace(0, size - 1, min(size, most)).round().astype(np.intp))


def _by_novelty(corpus: Corpus, rows: Rows) -> list[int]:
    """One sitting's rows, those first that have the most words new to it."""
    seen: set[str] = set()
    novelty = {}
    for row in rows[_evenly(len(rows), _MOST_CONSIDERED)].tolist():
        text = corpus.records[row].text[:400]
        terms = set(terms_in(text))
        if not is_pleasantry(words_of(text)):
            novelty[row] = min(len(terms - seen), 12) + (12 if not seen else 0)
        seen |= terms
    return sorted(novelty, key=lambda row: -novelty[row])


def end_of_last_sitting(corpus: Corpus, hidden: NDArray[np.bool_], limit: int) -> list[int]:
    """The latest rows of the latest sitting in which something was said, latest first."""
    visible = (~hidden).nonzero()[0]
    latest_first = visible[np.lexsort((corpus["seq"][visible], corpus["at"][visible]))[::-1]][:_MOST_CONSIDERED]
    rows: list[int] = []
    replies: list[int] = []
    for row in latest_first.tolist():
        if len(rows) >= limit or (rows and corpus.sitting[row] != corpus.sitting[rows[0]]):
            break
        record = corpus.records[row]
        if record.role == "assistant":
            replies.append(row)
        elif record.role == "user":
            # A goodbye, or an earlier "where were we?", is not where the work stopped.
            if not is_pleasantry(words_of(record.text[:400])) and not asks_to_carry_on(record.text[:400]):
                rows += [*(reply for reply in replies[:1] if corpus.sitting[reply] == corpus.sitting[row]), row]
            replies = []
    return rows[:limit]


def as_found(corpus: Corpus, rows: list[int], reason: str, meaning: Meaning) -> list[Found]:
    found = []
    for row in rows:
        record = corpus.records[row]
        excerpt = shorten(record.text.strip(), _EXCERPT_TOKENS)
        found.append(Found(record, excerpt, SIMILARITY, meaning.cosine_of(row), reason, None))
    return found
