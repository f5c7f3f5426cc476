"""Recall by meaning and keywords: from a query and a scope to hits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from conversational.backends.base import Backend
from conversational.errors import EmbeddingError, StorageError, describe
from conversational.memory.progress import Progress, reporting
from conversational.memory.relevance import NoRelevance, Request
from conversational.memory.scopes import Scope
from conversational.memory.searchable import SearchableScope
from conversational.memory.vectorizer import Vectorizer
from conversational.messages import to_message
from conversational.recall.ranker.query import gist, read_query
from conversational.recall.ranker.ranking import NEXT_TO_A_MATCH, Found, Ranking, rank
from conversational.recall.ranker.signals import measure
from conversational.recall.terms import STOP_WORDS, is_acknowledgement, words_of
from conversational.recall.window import Supplied, Window
from conversational.records import Dropped, Hit, Hits, Record

# How long a call waits for vectors that are still being made. Past it, their messages are found by keyword.
RECALL_WAIT_SECONDS = 2.0
SEARCH_WAIT_SECONDS = 10.0
_BULK_LEAD = 1000
_PARTNER_CHARS = 300


class HybridRelevance(NoRelevance):
    """With no `vectorizer`, it goes by keywords alone."""

    def __init__(self, vectorizer: Vectorizer | None, related_cosine: float) -> None:
        self._vectorizer, self._related_cosine = vectorizer, related_cosine

    def new_scope(self) -> Scope:
        return SearchableScope(self._vectorizer)

    def check(self) -> None:
        if self._vectorizer:
            # An embedder or a server that is down now is a matter for each turn to report.
            with suppress(EmbeddingError, StorageError):
                self._vectorizer.spaces.confirm()

    def request(self, query: str, limit: int, min_similarity: float) -> Request:
        request = super().request(query, limit, min_similarity)
        request.text = gist(query).strip()
        if self._vectorizer:
            try:
                spaces = self._vectorizer.spaces
                spaces.confirm()
                if limit and request.text:
                    vector = self._vectorizer.embed_query(request.text)
                    spaces.require(len(vector))
                    request.vector = vector
            except EmbeddingError as error:
                request.errors.append(describe(error))
                self._vectorizer.warn(describe(error))
        return request

    def recall(
        self, scope: Scope, request: Request, window: Window, hidden: set[int], supplied: Supplied
    ) -> tuple[list[Hit], list[Dropped]]:
        if len(request.text) < 60 and "?" not in request.text and _is_only_polite(request.text):
            return [], []
        ranking = self._rank(scope, request, hidden | window.seqs, RECALL_WAIT_SECONDS, supplied, window)
        dropped = [Dropped(found.record.id, "adds nothing new", found.excerpt[:200]) for found in ranking.repeats]
        dropped += [Dropped(r.id, f"similarity {value:.2f} is too low", r.text[:200]) for r, value in ranking.unrelated]
        return [_hit(found) for found in ranking.found], dropped

    def search(self, scope: Scope, request: Request) -> list[Hit]:
        ranking = self._rank(scope, request, scope.lineage.abandoned(), SEARCH_WAIT_SECONDS, Supplied(), Window())
        repeats = [found for found in ranking.repeats if found.reason != NEXT_TO_A_MATCH or not request.min_similarity]
        return Hits(_hit(found) for found in (ranking.found + repeats)[: request.limit])

    def _rank(
        self, scope: Scope, request: Request, hidden_seqs: set[int], patience: float, supplied: Supplied, window: Window
    ) -> Ranking:
        assert isinstance(scope, SearchableScope)
        if not request.limit or not request.text or not len(corpus := scope.catch_up()):
            return Ranking()
        hidden = np.zeros(len(corpus), bool)
        if supplied.wordings:
            hidden = np.isin(corpus["wording"], [hash(wording) for wording in supplied.wordings])
        hidden[corpus.rows_of(hidden_seqs)] = True
        if len(scope.sessions) > 1:  # A copied session has the window's messages too.
            shown = corpus.rows_of(window.seqs)
            hidden |= np.isin(corpus["at"], corpus["at"][shown]) & np.isin(corpus["wording"], corpus["wording"][shown])
        if hidden.all():
            return Ranking()
        query = read_query(request.text, corpus, window.last_turn)
        scope.errors = request.errors
        asked = []
        if self._vectorizer and request.vector is not None:
            asked.append(request.vector)
            with suppress(EmbeddingError):  # The query's own vector will do.
                asked += [self._vectorizer.embed_query(query.subject)] if query.subject else []
            space = self._vectorizer.spaces.require(len(request.vector))
            scope.collect_vectors(space)
            needed = {record.seq for record in query.context}
            if awaited := [seq for seq in scope.pending if seq in needed or not hidden[corpus.row_of[seq]]]:
                backlog = self._vectorizer.backlog
                if not backlog.wait(patience, awaited) and backlog.error:
                    request.errors.append(backlog.error)
                scope.collect_vectors(space)
        while True:
            pool = measure(corpus, query, asked, scope, hidden, request.limit)
            ranking = rank(corpus, query, pool, self._related_cosine, request.limit, request.min_similarity, hidden)
            # The caller may have a message under its id but in other words, such as before redaction.
            had = [corpus.row_of[found.record.seq] for found in ranking.found if supplied.has_id(found.record)]
            hidden[had] = True
            if not had or hidden.all():
                return Ranking() if had else ranking

    def prepare(self, scope: Scope) -> None:
        """Do ahead of the next turn what it would begin with."""
        assert isinstance(scope, SearchableScope)
        if self._vectorizer and (space := self._vectorizer.spaces.current) and scope.is_searched:
            scope.catch_up()
            scope.collect_vectors(space, queue=False)

    def stored(self, records: Sequence[Record]) -> None:
        if self._vectorizer:
            self._vectorizer.queue(records)

    def copied(self, originals: Sequence[Record], copies: Sequence[Record]) -> None:
        if self._vectorizer:
            self._vectorizer.copy(originals, copies)

    def erased(self, seqs: Collection[int]) -> None:
        if self._vectorizer:
            self._vectorizer.forget(seqs)

    def keep_pace(self) -> None:
        if self._vectorizer:
            self._vectorizer.backlog.wait(None, at_most=_BULK_LEAD)

    def reindex(self, log: Backend, progress: Progress | None) -> int:
        if not self._vectorizer:
            return 0
        with reporting("Embedding", progress) as report:
            return self._vectorizer.reindex(log, report)

    def flush(self, log: Backend) -> bool:
        return not self._vectorizer or self._vectorizer.flush(log)

    def close(self, log: Backend) -> None:
        if self._vectorizer:
            self._vectorizer.close(log)


def _is_only_polite(text: str) -> bool:
    """A mere "Thanks!" would match every earlier pleasantry. "Who am I" has no telling word either, but does ask."""
    words = words_of(text)
    return is_acknowledgement(words) and bool(words) and words[0] not in STOP_WORDS


def _hit(found: Found) -> Hit:
    partner = None
    if record := found.partner:
        # A question is at the end of its message, and an answer at the start.
        text = record.text.strip()
        excerpt = text[-_PARTNER_CHARS:] if record.seq < found.record.seq else text[:_PARTNER_CHARS]
        partner = _hit(Found(record, excerpt, found.similarity, None, NEXT_TO_A_MATCH, None))
    record = found.record
    at = datetime.fromtimestamp(record.at, UTC)
    return Hit(
        to_message(record), found.excerpt, found.similarity, found.cosine, at, record.session_id, record.turn_id,
        found.reason, partner, record.seq,
    )  # fmt: skip
