"""A scope that can be searched: its corpus, and its vectors kept in step with the log."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from conversational.embedders.base import Vectors
from conversational.errors import StorageError, describe
from conversational.indexes.exact import Matrix
from conversational.memory.scopes import Scope
from conversational.memory.spaces import BATCH, Space
from conversational.memory.vectorizer import Vectorizer
from conversational.recall.ranker.corpus import Corpus
from conversational.records import Record


class SearchableScope(Scope):
    """With exact search the vectors are held here. With an index they stay outside, and only a pool's are read."""

    def __init__(self, vectorizer: Vectorizer | None) -> None:
        super().__init__()
        self._vectorizer = vectorizer
        self._corpus = Corpus()
        # Reading history needs no corpus, so records wait here until the first search.
        self._unread: list[Record] = []
        self._space: Space | None = None
        self._matrix: Matrix | None = None
        self._indexed: set[int] | None = None
        # Records whose vectors the matrix, or the index, does not have yet.
        self.pending: dict[int, Record] = {}
        self.errors: list[str] = []

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._corpus.nbytes + (self._matrix.nbytes if self._matrix else 0)

    @property
    def is_searched(self) -> bool:
        return self._space is not None

    def catch_up(self) -> Corpus:
        if self._unread:
            known = len(self._corpus)
            self._corpus.add(self._unread)
            self._unread = []
            if self._vectorizer:
                self.pending.update((record.seq, record) for record in self._corpus.records[known:])
        return self._corpus

    def add(self, records: Sequence[Record]) -> None:
        super().add(records)
        self._unread += records

    def remove(self, records: Collection[Record]) -> None:
        super().remove(records)
        seqs = {record.seq for record in records}
        self._unread = [record for record in self._unread if record.seq not in seqs]
        self._corpus.remove(seqs)
        for seq in seqs:
            self.pending.pop(seq, None)
        if self._matrix:
            self._matrix.remove(seqs)
        if self._vectorizer and self._indexed is not None:
            self._vectorizer.forget(seqs & self._indexed)  # Another process may have deleted them.
            self._indexed -= seqs

    def collect_vectors(self, space: Space, *, queue: bool = True) -> None:
        """Take up the vectors that have reached the log, and queue the records that still have none."""
        assert self._vectorizer is not None
        exact = self._vectorizer.index is None
        if space != self._space or exact != (self._matrix is not None):
            self._space = space
            self._start_over(exact=exact)
        try:
            self._collect(space)
        except StorageError as error:
            self._do_without_index(error)
        if queue and self.pending:
            self._vectorizer.queue(list(self.pending.values()))

    def _start_over(self, *, exact: bool) -> None:
        assert self._space is not None
        self.pending = {record.seq: record for record in self._corpus.records}
        self._indexed = self._matrix = None
        if exact:
            self._matrix = Matrix(self._space.dimensions)
            self._matrix.reserve(int(self._corpus["passages"].sum()))

    def _collect(self, space: Space) -> None:
        assert self._vectorizer is not None
        index = None if self._matrix else self._vectorizer.index
        if index and self._indexed is None:
            held = index.held(space.name, list(self.sessions))
            # A record newer than this copy of the log is no stray.
            newest = max(self._corpus.row_of, default=0)
            index.remove(space.name, [seq for seq in held.difference(self._corpus.row_of) if seq < newest])
            self._indexed = held.intersection(self._corpus.row_of)
            self.pending = {seq: record for seq, record in self.pending.items() if seq not in held}
        seqs, counts = list(self.pending), self._corpus["passages"]
        for start in range(0, len(seqs), BATCH):
            stored = self._vectorizer.spaces.read(space, seqs[start : start + BATCH])
            vectors = {
                seq: passages for seq, passages in stored.items() if len(passages) == counts[self._corpus.row_of[seq]]
            }
            if self._matrix:
                self._matrix.add(vectors)
            elif index and self._indexed is not None and vectors:
                index.add(
                    space.name, {(self.pending[seq].session_id, seq): passages for seq, passages in vectors.items()}
                )
                self._indexed.update(vectors)
            for seq in vectors:
                del self.pending[seq]

    def _do_without_index(self, error: StorageError) -> None:
        """Search exactly for now. The next search reconciles the index, and tries it again."""
        if self._matrix or self._space is None:
            raise error
        assert self._vectorizer is not None
        self._vectorizer.warn(describe(error))
        self.errors.append(f"{describe(error)} Searched without the index.")
        self._start_over(exact=True)
        self._collect(self._space)

    def nearest(self, vector: Vectors, count: int) -> list[int]:
        assert self._vectorizer is not None and self._space is not None
        if (index := self._vectorizer.index) and self._indexed is not None:
            try:
                seqs = index.nearest(self._space.name, list(self.sessions), vector, count)
                if len(seqs) < min(count, len(self._indexed)):
                    raise StorageError("The index has lost some of this scope's vectors, and will be refilled.")
                return seqs
            except StorageError as error:
                self._do_without_index(error)
        assert self._matrix is not None
        return self._matrix.nearest(vector, count)

    def fetch(self, seqs: Sequence[int], counts: Sequence[int]) -> Vectors:
        if self._matrix:
            return self._matrix.fetch(seqs, counts)
        assert self._vectorizer is not None and self._space is not None
        stored = self._vectorizer.spaces.read(self._space, seqs)
        nothing = np.zeros((max(counts, default=0), self._space.dimensions), np.float32)
        parts = [
            stored[seq] if len(stored.get(seq, ())) == count else nothing[:count]
            for seq, count in zip(seqs, counts, strict=True)
        ]
        return np.concatenate([nothing[:0], *parts])
