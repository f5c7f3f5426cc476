"""Put a turn's profile together, from statements, notes, and messages that are chosen for their time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest

import numpy as np

from conversational.memory.notes.profile import NotesInView
from conversational.recall.budget import Retrieved
from conversational.recall.hits import quoted_hit, whole_message
from conversational.recall.ranker import episodes
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.query import Query
from conversational.recall.ranker.ranking import Ranking
from conversational.recall.statements.profile import choose_profile
from conversational.recall.statements.relevance import MessageRelevance
from conversational.records import FROM_THAT_TIME, LAST_SESSION, Hit

_LAST_SESSION_MESSAGES = 6
_TERMS_OF_A_SUBJECT = 4
_SPREAD = 16
# With summaries to spend it on, this much of the profile may go to the time or the project that is asked about.
_SUMMARIES_SHARE = 0.45
_FACTS_A_STATEMENT = 3


@dataclass
class Profiler:
    """Fills in the profile's part of a `Retrieved`. `notes` is None if the scope has none."""

    corpus: Corpus
    query: Query
    relevance: MessageRelevance
    notes: NotesInView | None

    def add_statements(self, retrieved: Retrieved, ranking: Ranking, tokens: int) -> None:
        relevance = self.relevance
        if self.notes:
            # A noted statement that no fact speaks for still comes if the query is plainly about it.
            seqs, is_related = relevance.statements["seq"], relevance.similarity >= 0.55
            is_noted, is_cited = (np.isin(seqs, list(some)) for some in (self.notes.covered, self.notes.cited))
            relevance.visible = relevance.visible & ~is_cited & (~is_noted | is_related)
        shown = [found.record.seq for found in ranking.found]
        groups = choose_profile(self.corpus, relevance, shown, ranking.best_rows, tokens)
        as_hit = cache(partial(quoted_hit, clock=self.query.clock))
        retrieved.statements = ([as_hit(quote) for quote in group] for group in groups)
        if self.notes:
            facts = self.notes.facts(self.corpus["seq"][ranking.best_rows].tolist(), tokens)
            retrieved.statements = _interleaved(retrieved.statements, facts)

    def add_episode(self, retrieved: Retrieved, session_id: str, *, is_new: bool, carries_on: bool) -> None:
        """More of the time or the project that is asked about; or for a new session, the end of the last one."""
        corpus, query, hidden, notes = self.corpus, self.query, self.relevance.hidden, self.notes
        if query.only_a_date and (rows := episodes.spread(corpus, query, hidden, _SPREAD)):
            summaries = notes.summaries(corpus["seq"][rows].tolist()) if notes else []
            retrieved.episode = summaries + self._messages(rows, FROM_THAT_TIME)
        elif notes and notes.is_about_a_whole and (summaries := notes.related_summaries()):
            retrieved.episode = summaries
        else:
            # A query with a subject of its own is less likely to carry on, so the last turn will do.
            has_subject = len(query.terms) >= _TERMS_OF_A_SUBJECT and not query.points_back
            rows = episodes.end_of_last_sitting(corpus, hidden, 2 if has_subject else _LAST_SESSION_MESSAGES)
            elsewhere = [row for row in rows if is_new and corpus.records[row].session_id != session_id]
            messages = self._messages(elsewhere, LAST_SESSION)
            summaries = notes.summaries(corpus["seq"][rows if carries_on else elsewhere].tolist()) if notes else []
            retrieved.episode = [*messages[:2], *summaries, *messages[2:]]
            return
        if summaries:
            retrieved.episode_share = _SUMMARIES_SHARE

    def _messages(self, rows: list[int], reason: str) -> list[Hit]:
        return [whole_message(self.corpus.records[row], reason, self.query.clock) for row in rows]


def _interleaved(statements: Iterable[list[Hit]], facts: Iterator[list[Hit]]) -> Iterator[list[Hit]]:
    for groups in zip_longest(statements, *[facts] * _FACTS_A_STATEMENT):
        yield from filter(None, groups)
