"""Make vectors: a query's at once, the log's in the background, or all of them anew."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from conversational.backends.base import Backend, VectorStorage
from conversational.embedders.base import Embedder, Vectors
from conversational.errors import StorageError, describe
from conversational.indexes.base import Index
from conversational.memory.backlog import Backlog
from conversational.memory.progress import Progress
from conversational.memory.spaces import BATCH, Space, Spaces
from conversational.recall.passages import embedded_texts, is_searchable
from conversational.records import Record

logger = logging.getLogger("conversational")

_REMEMBERED_QUERIES = 256
# A longer backlog is left in the log, to be found when its scopes are used or flushed.
_MAX_BACKLOG = 50_000


class Vectorizer:
    def __init__(self, storage: VectorStorage, embedder: Embedder, index: Index | None, *, transient: bool) -> None:
        """`transient` vectors end with this process, so their part of the index is removed on closing."""
        self._transient = transient
        self.spaces = Spaces(storage, embedder)
        self.backlog = Backlog(self._embed_backlog, self.warn, embedder.batch_chars)
        self._embedder, self._index = embedder, index
        # By the text's hash. A turn's question is embedded as a query, and need not be again as a document.
        self._queries: dict[int, Vectors] = {}
        self._warned: set[str] = set()
        self._overflowed: set[str] = set()

    @property
    def index(self) -> Index | None:
        return self._index if self._index is not None and self._index.usable else None

    def warn(self, error: str) -> None:
        """Log each kind of trouble once, until vectors are made again."""
        if error not in self._warned:
            self._warned.add(error)
            logger.warning("Vector search is degraded, and will catch up when it can. %s", error)

    def embed_query(self, text: str) -> Vectors:
        vector: Vectors = self._embedder.embed([text], query=True)[0]
        if len(self._queries) > _REMEMBERED_QUERIES:
            self._queries.clear()
        self._queries[hash(text)] = vector
        return vector

    def queue(self, records: Sequence[Record]) -> None:
        if len(self.backlog) > _MAX_BACKLOG:
            self._overflowed.update(record.session_id for record in records)
        else:
            # Texts of like length embed faster together.
            self.backlog.put(sorted(filter(is_searchable, records), key=lambda record: len(record.text)))

    def forget(self, seqs: Collection[int]) -> None:
        self.backlog.discard(seqs)
        try:
            if self.index and seqs and (space := self.spaces.stored()):
                self.index.remove(space.name, seqs)
        except StorageError as error:
            logger.warning("The index still holds vectors of deleted messages; reindex() removes them. %s", error)

    def flush(self, log: Backend) -> bool:
        while self.backlog.wait(None):
            if not self._overflowed:
                return True
            self.queue(log.read(self._overflowed.pop()))
        return False

    def close(self, log: Backend) -> None:
        try:
            if not self.backlog.error:  # A failing embedder is not worth the wait; the next process catches up.
                self.flush(log)
        finally:
            self.backlog.stop(1)
            if self.index and self.spaces.current and self._transient:
                with suppress(StorageError):
                    self.index.drop(self.spaces.current.name)
            if self._index:
                self._index.close()

    def _embed_backlog(self, records: Sequence[Record]) -> None:
        # Another process may have got there first.
        space = self.spaces.confirm()
        done = self.spaces.read(space, [record.seq for record in records]) if space else {}
        if records := [record for record in records if record.seq not in done]:
            vectors = self._embed(records)
            self.keep(self.spaces.require(vectors[0].shape[1]), records, vectors)

    def _embed(self, records: Sequence[Record]) -> list[Vectors]:
        passages = [embedded_texts(record) for record in records]
        texts = dict.fromkeys(text for group in passages for text in group)
        known = {text: vector for text in texts if (vector := self._queries.pop(hash(text), None)) is not None}
        if known and not self.spaces.is_symmetric():
            known = {}
        for batch in _slices([text for text in texts if text not in known], 2 * self._embedder.batch_chars):
            if self.backlog.stopped:
                raise StorageError("The memory was closed.")
            known.update(zip(batch, self._embedder.embed(batch), strict=True))
        return [np.stack([known[text] for text in group]) for group in passages]

    def keep(self, space: Space, records: Sequence[Record], vectors: Sequence[Vectors]) -> None:
        pairs = list(zip(records, vectors, strict=True))
        self.spaces.write(space, {record.seq: passages for record, passages in pairs})
        try:
            if self.index:
                self.index.add(space.name, {(record.session_id, record.seq): passages for record, passages in pairs})
            self._warned.clear()
        except StorageError as error:
            self.warn(describe(error))  # Each scope reconciles the index with the log when it is searched.

    def copy(self, sources: Sequence[Record], copies: Sequence[Record]) -> None:
        """Give copied records their originals' vectors, rather than paying for them again."""
        if space := self.spaces.stored():
            vectors = self.spaces.read(space, [record.seq for record in sources])
            by_id = {record.id: vectors[record.seq] for record in sources if record.seq in vectors}
            self.spaces.write(space, {record.seq: by_id[record.id] for record in copies if record.id in by_id})

    def reindex(self, backend: Backend, progress: Progress) -> int:
        """Fill a new space, then switch to it. An interrupted run leaves its space on record, and the next goes on."""
        storage, old = self.spaces.storage, self.spaces.stored()
        space = self.spaces.stored("next_embedder")
        if space is None or space == old or not self.spaces.is_mine(space):
            space = self.spaces.describe(len(self.spaces.probe()))
            storage.set_setting("next_embedder", space.dumps())
        sessions = backend.sessions()
        total, done = sum(session.messages for session in sessions), 0
        for session in sessions:
            records = backend.read(session.session_id)
            for batch in _record_batches(records, self._embedder.batch_chars):
                kept = self.spaces.read(space, [record.seq for record in batch])
                if missing := [record for record in batch if record.seq not in kept and is_searchable(record)]:
                    self.keep(space, missing, self._embed(missing))
                done += len(batch)
                progress(done, max(total, done))
        storage.set_setting("embedder", space.dumps())
        self.spaces.current = space
        if self.index and old:
            self.index.drop(old.name)
        return done


def _slices(texts: Sequence[str], chars: int) -> Iterator[Sequence[str]]:
    """Runs of about `chars` characters."""
    start = base = 0
    for end, total in enumerate(accumulate(map(len, texts)), 1):
        if total - base >= chars or end - start == BATCH or end == len(texts):
            yield texts[start:end]
            start, base = end, total


def _record_batches(records: Sequence[Record], chars: int) -> Iterator[Sequence[Record]]:
    start = 0
    for texts in _slices([record.text for record in records], chars):
        yield records[start : start + len(texts)]
        start += len(texts)
