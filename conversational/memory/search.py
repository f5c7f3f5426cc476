"""One query's way from its text to hits and a profile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conversational.clock import Clock
from conversational.concurrency import in_background
from conversational.display import counted
from conversational.errors import STILL_EMBEDDING, EmbeddingError, describe
from conversational.memory.embedding.identity import Space
from conversational.memory.embedding.vectorizer import WORTH_A_JUDGE, Vectorizer
from conversational.memory.notes.notebook import Notebook
from conversational.memory.notes.profile import NotesInView
from conversational.memory.profiling import Profiler
from conversational.memory.retriever import Request
from conversational.memory.scope import Scope
from conversational.memory.search_index import SearchIndex
from conversational.recall.budget import Retrieved
from conversational.recall.columns import Vectors
from conversational.recall.hits import as_hit
from conversational.recall.ranker import episodes
from conversational.recall.ranker.meaning import Meaning
from conversational.recall.ranker.query import Query, asks_to_carry_on, gist, read_query
from conversational.recall.ranker.ranking import NEXT_TO_A_MATCH, Ranker, Ranking, too_low
from conversational.recall.ranker.signals import WordSignals, measure
from conversational.recall.scale import Scale
from conversational.recall.statements.relevance import MessageRelevance
from conversational.recall.terms import STOP_WORDS, is_pleasantry, words_of
from conversational.recall.window import Supplied, Window
from conversational.records import FROM_THAT_TIME, Dropped, Hit, Hits

# How long a call waits for vectors that are still being made. Past it, their messages are found by keyword.
RECALL_WAIT_SECONDS = 2.0
SEARCH_WAIT_SECONDS = 10.0

# An embedder that answers sooner than this is not worth a thread.
_INLINE_SECONDS = 0.001


class _QueryVector(NamedTuple):
    vector: Vectors
    space: Space
    scale: Scale


@dataclass
class _Reading:
    """The query, read against one version of the scope. `hidden` marks the rows that may not come back."""

    version: int
    query: Query
    hidden: NDArray[np.bool_]
    words: WordSignals


class Search:
    """Three steps, so that no lock is held while an embedder is waited for.

    The query's embedding starts on construction. `prepare`, with the scope locked, does meanwhile all that needs no
    vector. `wait` is called with no lock. Then `for_turn` or `for_search` ranks, with the scope locked again.
    """

    def __init__(self, request: Request, vectorizer: Vectorizer | None) -> None:
        self._request, self._vectorizer = request, vectorizer
        self._text = gist(request.text).strip()
        self.errors: list[str] = []
        self._reading: _Reading | None = None
        self._awaited: list[int] = []
        self._embedded: _QueryVector | None = None
        self._subject: Vectors | None = None
        self._embedding = None
        if vectorizer:
            self._embedding = in_background(self._embed, inline=vectorizer.query_seconds < _INLINE_SECONDS)

    def _embed(self) -> _QueryVector | None:
        assert self._vectorizer is not None
        known = self._vectorizer.spaces.confirm()
        if self._text and (self._request.limit or self._request.profile_tokens):
            vector = self._vectorizer.embed_query(self._text)
        elif self._request.profile_tokens and known:
            vector = np.zeros(known.dimensions, np.float32)  # Near nothing, so that only lastingness counts.
        else:
            return None
        space = self._vectorizer.spaces.require(len(vector))
        return _QueryVector(vector, space, self._vectorizer.calibration.scale(space))

    def prepare(self, scope: Scope, exclude: Callable[[], set[int]], window: Window, supplied: Supplied) -> None:
        """`exclude` gives the `seq`s that may not come back, besides those in the window or supplied by the caller.

        It is asked again whenever the scope has changed.
        """
        self._scope, self._exclude, self._window, self._supplied = scope, exclude, window, supplied
        self._reading = None
        if not (self._request.limit and self._text) and not self._request.profile_tokens:
            return
        if scope.index is None:
            scope.attach(SearchIndex(self._vectorizer, scope.owner))
        assert isinstance(scope.index, SearchIndex)
        self._index = scope.index
        if self._read() and self._vectorizer:
            if space := self._vectorizer.spaces.current:
                self._index.collect_vectors(space, self.errors)
            self._index.queue_missing()
            self._awaited = self._lacking(self._index.missing())

    def wait(self, *, for_turn: bool) -> None:
        if not self._embedding or not self._vectorizer:
            return
        try:
            self._embedded = self._embedding.result()
        except EmbeddingError as error:
            self.errors.append(describe(error))
            self._vectorizer.warn(describe(error))
        if self._embedded and self._reading:
            if subject := self._reading.query.subject:
                with suppress(EmbeddingError):  # The query's own vector will do.
                    self._subject = self._vectorizer.embed_query(subject)
            if self._awaited:
                patience = RECALL_WAIT_SECONDS if for_turn else SEARCH_WAIT_SECONDS
                self._vectorizer.worker.wait_for(self._awaited, patience, once=for_turn)

    def for_turn(self) -> Retrieved:
        if not self._reading or not (reading := self._read()):
            return Retrieved()
        meaning, relevance = self._measure(reading)
        ranking = Ranking() if _is_only_polite(self._text) else self._rank(reading, meaning, relevance)
        clock = reading.query.clock
        dropped = [Dropped(found.record.id, "adds nothing new", found.excerpt[:200]) for found in ranking.repeats]
        for record, similarity in ranking.unrelated:
            dropped.append(Dropped(record.id, too_low(similarity), record.text[:200]))
        if ranking.explanation:
            dropped.insert(0, ranking.explanation)
        retrieved = Retrieved([as_hit(found, clock) for found in ranking.found], dropped)
        if tokens := self._request.profile_tokens:
            notes = self._notes(reading.query, meaning)
            profiler = Profiler(self._index.corpus, reading.query, relevance, notes)
            profiler.add_statements(retrieved, ranking, tokens)
            session_id, is_new = self._supplied.session_id, self._window.is_new_session
            profiler.add_episode(retrieved, session_id, is_new=is_new, carries_on=self._carries_on)
            if notes and self._request.wants_summary:
                trimmed = [r.seq for r in self._scope.sessions.get(session_id, ()) if r.seq not in self._window.seqs]
                retrieved.episode += notes.summaries(trimmed)
        return retrieved

    def for_search(self) -> list[Hit]:
        if not self._reading or not (reading := self._read()):
            return Hits()
        ranking = self._rank(reading, *self._measure(reading))
        any_will_do = not self._request.min_similarity
        repeats = [found for found in ranking.repeats if found.reason != NEXT_TO_A_MATCH or any_will_do]
        return Hits(as_hit(found, reading.query.clock) for found in (ranking.found + repeats)[: self._request.limit])

    def _read(self) -> _Reading | None:
        """None if no message may come back. It is read again if another thread has changed the scope meanwhile."""
        corpus = self._index.corpus
        if self._reading and self._reading.version == self._scope.version:
            return self._reading
        self._reading, self._excluded = None, self._exclude()
        if len(corpus) and not (hidden := self._hidden()).all():
            clock = Clock(self._request.zone, self._scope.latest_offset, self._request.now)
            query = read_query(self._text, corpus, clock, self._window.last_turn)
            self._reading = _Reading(self._scope.version, query, hidden, WordSignals(corpus, query, hidden))
        return self._reading

    def _hidden(self) -> NDArray[np.bool_]:
        corpus, supplied = self._index.corpus, self._supplied
        hidden = np.zeros(len(corpus), bool)
        if supplied.wordings:
            hidden = np.isin(corpus["wording"], [hash(wording) for wording in supplied.wordings])
        hidden[corpus.rows_of(self._excluded | self._window.seqs)] = True
        # The caller may have a message under its id but in other words, such as before redaction.
        by_id = self._scope.by_id.get(supplied.session_id, {})
        named = (by_id[name] for name in (*supplied.earlier_ids, *supplied.question_ids) if name in by_id)
        hidden[corpus.rows_of(record.seq for record in named if supplied.has_id(record))] = True
        if len(self._scope.sessions) > 1 and self._window.seqs:  # A copied session has the window's messages too.
            shown = corpus.rows_of(self._window.seqs)
            hidden |= np.isin(corpus["at"], corpus["at"][shown]) & np.isin(corpus["wording"], corpus["wording"][shown])
        return hidden

    def _lacking(self, seqs: Sequence[int]) -> list[int]:
        """Those of `seqs` whose vectors this search would use."""
        assert self._reading is not None
        needed = {record.seq for record in self._reading.query.context}
        row_of, hidden = self._index.corpus.row_of, self._reading.hidden
        return [seq for seq in seqs if seq in needed or not hidden[row_of[seq]]]

    def _measure(self, reading: _Reading) -> tuple[Meaning, MessageRelevance]:
        index, query, asked = self._index, reading.query, []
        if self._embedded and self._vectorizer:
            space = self._embedded.space
            asked = [vector for vector in (self._embedded.vector, self._subject) if vector is not None]
            if self._awaited or not index.holds(space):
                index.collect_vectors(space, self.errors)
                index.queue_missing()
            if len(index.statements) >= WORTH_A_JUDGE:
                self._vectorizer.ensure_judge(space)
            index.statements.use_judge(self._vectorizer.calibration.judge(space))
            if lacking := [seq for seq in self._awaited if seq in index.pending]:
                cause = self._vectorizer.worker.error
                self.errors.append(
                    cause or f"{STILL_EMBEDDING} {counted(len(lacking), 'message')} went by keyword alone."
                )
        meaning = Meaning(index.corpus, index, asked, query.context)
        relevance = MessageRelevance(index.corpus, index.statements, index.links, reading.hidden, self._scale)
        relevance.measure(self._text, query.terms, meaning.query)
        return meaning, relevance

    @property
    def _scale(self) -> Scale:
        return self._embedded.scale if self._embedded else Scale()

    def _rank(self, reading: _Reading, meaning: Meaning, relevance: MessageRelevance) -> Ranking:
        corpus, query, request = self._index.corpus, reading.query, self._request
        if not request.limit or not self._text:
            return Ranking()
        if query.only_a_date:
            rows, reason = episodes.spread(corpus, query, reading.hidden, request.limit), FROM_THAT_TIME
        elif self._carries_on:
            rows, reason = episodes.end_of_last_sitting(corpus, reading.hidden, request.limit), episodes.LAST_SITTING
        else:
            rows, reason = [], ""
        if rows and request.min_similarity <= episodes.SIMILARITY:
            ranking = Ranking(episodes.as_found(corpus, rows, reason, meaning))
            if request.explain and (record := self._scope.lookup(request.explain)):
                ranking.explanation = Dropped(record.id, "the query asks about a time, and others were chosen for it")
            return ranking
        self._index.errors = self.errors
        record = self._scope.lookup(request.explain) if request.explain else None
        wanted = corpus.row_of.get(record.seq) if record else None
        pool = measure(corpus, query, reading.words, meaning, relevance, self._index, request.limit, wanted)
        in_view = reading.hidden.copy()
        in_view[corpus.rows_of(self._excluded)] = False
        ranker = Ranker(corpus, query, pool, relevance, self._scale, reading.hidden, in_view)
        ranking = ranker.rank(request.limit, request.min_similarity)
        if wanted is not None:
            ranking.explanation = ranker.explain(wanted, request.limit, request.min_similarity)
        return ranking

    @property
    def _carries_on(self) -> bool:
        return asks_to_carry_on(self._text, in_mid_sitting=self._window.is_in_mid_sitting)

    def _notes(self, query: Query, meaning: Meaning) -> NotesInView | None:
        if not self._scope.note_rows or not (notebook := Notebook.of(self._scope)).entries:
            return None
        notes, space = NotesInView(notebook, self._excluded, query), self._embedded.space if self._embedded else None
        notes.measure(self._text, meaning.query, space, self._index.statements.judge, self._scale)
        return notes


def _is_only_polite(text: str) -> bool:
    """A mere "Thanks!" would match every earlier pleasantry. "Who am I" has no telling word either, but does ask."""
    if len(text) >= 60 or "?" in text or asks_to_carry_on(text):
        return False
    words = words_of(text)
    return is_pleasantry(words) and bool(words) and words[0] not in STOP_WORDS
