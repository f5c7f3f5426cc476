"""Choose the statements of a profile: those that always matter, and those that matter to this query."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from conversational.recall.columns import Scores
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.statements.relevance import SURELY_LASTING, MessageRelevance, Relevance
from conversational.records import Record

# What these add to a statement's score: the ranker's opinion of its message, being essential, and being the latest.
_RANKED, _ESSENTIAL, _RECENT = 2.0, 5.0, 0.5
# What a statement loses for each better one on its topic, in the ranking for any query and in that for this one.
_CROWDING_FOR_ANY, _CROWDING_FOR_THIS = 0.25, 0.08
# One place in so many goes to the ranking for any query.
_EVERY = 4
_SURELY_PASSING = -1.5
# Generous guesses, for how many statements are worth weighing.
_LEAST_TOKENS, _CHARS_A_TOKEN, _SHORTLIST = 10, 5, 4
_CONTEXT_CHARS = 160
_UPDATE_STEPS = 3


class Quote(NamedTuple):
    """A piece of a message. `asked` is the assistant's question that it answers, if it says too little alone."""

    record: Record
    start: int
    end: int
    asked: Quote | None = None
    similarity: float = 0.0

    @property
    def text(self) -> str:
        return self.record.text[self.start : self.end].strip()


def choose_profile(
    corpus: Corpus, relevance: MessageRelevance, shown: Sequence[int], best_rows: Sequence[int], tokens: int
) -> Iterator[list[Quote]]:
    """Groups of statements, the most wanted first, and more than fit in `tokens`. A group is shown whole or not at all.

    It holds a statement, the context that it needs, and whatever may have changed it since. `shown` are the `seq`s
    of the hits, whose updates come first, and `best_rows` are the ranker's best messages.
    """
    statements = relevance.statements
    of_hits = (np.isin(statements["seq"], shown) & (relevance.lasting > 0)).nonzero()[0].tolist()
    wanted = most_wanted(relevance, _lent(corpus, relevance, best_rows), tokens)
    members = {row: [row, *_context(corpus, relevance, row)] for row in wanted}
    updates: dict[int, list[int]] = {}
    rows = [*of_hits, *(member for group in members.values() for member in group)]
    for _ in range(_UPDATE_STEPS):
        updates |= relevance.updates([row for row in dict.fromkeys(rows) if row not in updates])
        rows = [later for row in rows for later in updates[row]]
    groups = [_with_updates(updates[row], updates) for row in of_hits]
    groups += [_with_updates(group, updates) for group in members.values()]
    quote = cache(partial(_quote, corpus, relevance))
    return ([quote(row) for row in group] for group in groups if group)


def _lent(corpus: Corpus, relevance: MessageRelevance, best_rows: Sequence[int]) -> Scores:
    """For each statement, from 0 to 1: how high the ranker put its message, or the reply to it."""
    lent = np.zeros(len(corpus) + 1, np.float32)
    rows = np.array(best_rows[::-1], np.intp)
    rows = np.where(corpus["by_user"][rows], rows, corpus.neighbours(rows, (-1,))[:, 0])
    lent[rows] = np.linspace(1, 0.3, len(rows))[::-1]
    return lent[relevance.messages]


def most_wanted(relevance: Relevance, lent: Scores, tokens: int) -> list[int]:
    """Two rankings, interleaved: for this query, and for any. It stops at somewhat more than fits in `tokens`."""
    statements, lasting, count = relevance.statements, relevance.lasting, tokens // _LEAST_TOKENS + 1
    recency = _RECENT * np.linspace(0, 1, len(statements))
    always = np.minimum(lasting, SURELY_LASTING) + _ESSENTIAL * statements.essential + recency
    always[(lasting < 0) | ~relevance.visible] = -np.inf
    now = relevance.score + _RANKED * lent + recency
    bears_on_query = (relevance.similarity >= 0.5) | (relevance.keywords >= 0.5) | (lent > 0)
    now[((lasting < _SURELY_PASSING) & ~bears_on_query) | ~relevance.visible] = -np.inf
    for_any = _varied(relevance, always, _CROWDING_FOR_ANY, count)
    for_this = _varied(relevance, now, _CROWDING_FOR_THIS, count)
    chosen: dict[int, None] = {}
    room = _CHARS_A_TOKEN * tokens
    while room > 0:
        first, second = (for_any, for_this) if len(chosen) % _EVERY == 1 else (for_this, for_any)
        row = next((row for ranking in (first, second) for row in ranking if row not in chosen), None)
        if row is None:
            break
        chosen[row] = None
        room -= len(statements.text(row))
    return list(chosen)


def _varied(relevance: Relevance, scores: Scores, decay: float, count: int) -> Iterator[int]:
    """Rows by score, where each statement loses `decay` for every better one on its topic."""
    statements = relevance.statements
    rows = np.isfinite(scores).nonzero()[0]
    if len(rows) > _SHORTLIST * count:
        rows = rows[np.argpartition(-scores[rows], _SHORTLIST * count)[: _SHORTLIST * count]]
    topics = statements.topics[rows].argmax(axis=1)
    order = np.lexsort((rows, -scores[rows], topics))
    rows, topics = rows[order], topics[order]
    # Of statements in the same words, the latest stands for all.
    alike = (np.isin(statements["wording"], statements["wording"][rows]) & relevance.visible).nonzero()[0]
    alike = alike[np.argsort(statements["at"][alike], kind="stable")]
    latest = dict(zip(statements["wording"][alike].tolist(), alike.tolist(), strict=True))
    distinct = np.sort(np.unique(statements["wording"][rows], return_index=True)[1])
    rows, topics = rows[distinct], topics[distinct]
    lowered = scores[rows] - decay * (np.arange(len(rows)) - np.searchsorted(topics, topics))
    best = rows[np.argsort(-lowered, kind="stable")[:count]]
    return (latest[wording] for wording in statements["wording"][best].tolist())


def _before(corpus: Corpus, record: Record, steps: int) -> Record | None:
    """The message so many steps earlier in the same sitting."""
    row = corpus.row_of[record.seq]
    earlier = int(corpus.row_at[corpus.place[row] - steps])
    return corpus.records[earlier] if earlier >= 0 and corpus.sitting[earlier] == corpus.sitting[row] else None


def _asked(corpus: Corpus, relevance: MessageRelevance, row: int) -> Record | None:
    if not relevance.statements["is_fragment"][row]:
        return None
    reply = _before(corpus, relevance.statements.records[row], 1)
    if reply is None or relevance.hidden[corpus.row_of[reply.seq]]:
        return None
    return reply if reply.role == "assistant" and reply.text.rstrip().endswith(("?", "？")) else None


def _context(corpus: Corpus, relevance: MessageRelevance, row: int) -> list[int]:
    """The user's previous statement, for a fragment that answers no question, and any correction that follows."""
    statements, found = relevance.statements, []
    record = statements.records[row]
    leans_back = row > 0 and statements["is_fragment"][row] and not _asked(corpus, relevance, row)
    if leans_back and statements.records[row - 1] is _before(corpus, record, 2):
        found.append(row - 1)
    is_corrected = row + 1 < len(statements) and corpus["corrects"][relevance.messages[row + 1]]
    if is_corrected and record is _before(corpus, statements.records[row + 1], 2):
        found.append(row + 1)
    return [other for other in found if relevance.visible[other]]


def _with_updates(rows: Sequence[int], updates: dict[int, list[int]]) -> list[int]:
    group = list(rows)
    for row in group:  # It grows as it is read.
        group += [later for later in updates.get(row, ()) if later not in group]
    return group


def _quote(corpus: Corpus, relevance: MessageRelevance, row: int) -> Quote:
    statements, asked = relevance.statements, None
    if reply := _asked(corpus, relevance, row):
        end = len(reply.text.rstrip())
        start = max(end - _CONTEXT_CHARS, *(reply.text.rfind(mark, 0, end - 1) + 1 for mark in ".!?\n"))
        asked = Quote(reply, start, end)
    start, end = int(statements["start"][row]), int(statements["end"][row])
    return Quote(statements.records[row], start, end, asked, float(relevance.similarity[row]))
