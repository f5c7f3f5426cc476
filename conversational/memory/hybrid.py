"""`VectorMemory`'s retriever: by meaning and by keywords."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from conversational.backends.base import Backend
from conversational.errors import EmbeddingError, StorageError
from conversational.memory.embedding.vectorizer import CLOSE_SECONDS, Vectorizer
from conversational.memory.progress import Progress, reporting
from conversational.memory.retriever import Request, Retriever
from conversational.memory.scope import ScopeKey
from conversational.memory.search import Search
from conversational.records import Record

if TYPE_CHECKING:
    from conversational.memory.notes.taker import NoteTaker

_BULK_LEAD = 1000


class HybridRetriever(Retriever):
    """With no `vectorizer`, it goes by keywords alone. With no `note_taker`, it uses the notes that there are."""

    def __init__(self, vectorizer: Vectorizer | None, note_taker: NoteTaker | None) -> None:
        self._vectorizer, self._note_taker = vectorizer, note_taker

    def start(self, request: Request) -> Search:
        return Search(request, self._vectorizer)

    def check(self) -> None:
        if self._vectorizer:
            # An embedder or a server that is down now is a matter for each turn to report.
            with suppress(EmbeddingError, StorageError):
                self._vectorizer.spaces.confirm()

    def stored(self, records: Sequence[Record], user_id: str | None, *, imported: bool) -> None:
        if self._vectorizer and records:
            self._vectorizer.queue(records, user_id or records[0].session_id)
        if self._note_taker and records and not imported:
            self._note_taker.stored(records, user_id)

    def renote(self, key: ScopeKey) -> None:
        if self._note_taker:
            self._note_taker.erased(key)

    def edited(self, record: Record, user_id: str | None) -> None:
        if self._vectorizer:
            self._vectorizer.embed_again(record, user_id or record.session_id)

    def copied(self, originals: Sequence[Record], copies: Sequence[Record]) -> None:
        if self._vectorizer:
            self._vectorizer.copy(originals, copies)

    def erased(self, seqs: Collection[int]) -> None:
        if self._vectorizer:
            self._vectorizer.forget(seqs)

    def keep_pace(self) -> None:
        if self._vectorizer and not self._vectorizer.worker.error:
            self._vectorizer.worker.drain(at_most=_BULK_LEAD)

    def reindex(self, log: Backend, progress: Progress | None) -> int:
        if not self._vectorizer:
            return 0
        with reporting("Embedding", progress) as report:
            return self._vectorizer.reindex(log, report)

    def flush_vectors(self, log: Backend) -> bool:
        return not self._vectorizer or self._vectorizer.flush(log)

    def flush_notes(self) -> bool:
        return not self._note_taker or self._note_taker.flush()

    def close(self) -> None:
        if self._note_taker:
            self._note_taker.close(CLOSE_SECONDS)
        if self._vectorizer:
            self._vectorizer.close()
