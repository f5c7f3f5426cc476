"""What makes one cached scope searchable: its corpus, its statements, and its vectors kept in step with the log."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from conversational.errors import StorageError, describe
from conversational.indexes.exact import Matrix
from conversational.memory.embedding.identity import BATCH, Space
from conversational.memory.embedding.vectorizer import Vectorizer
from conversational.recall.columns import Rows, Vectors
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.statements.links import Links
from conversational.recall.statements.table import Statements
from conversational.records import Record

# An outside index is asked for so many more passages at most, to make up for those that are hidden.
_HIDDEN_IN_AN_INDEX = 1000
_LINKED_BETWEEN_TURNS = 100


class SearchIndex:
    """With exact search, the passages' vectors are held here. With an outside index, only a pool's are read.

    Statements' vectors are held here either way. The scope's lock guards all of it.
    """

    def __init__(self, vectorizer: Vectorizer | None, owner: str) -> None:
        self._vectorizer, self._owner = vectorizer, owner
        self.corpus = Corpus()
        self.statements = Statements()
        self.links = Links(self.statements)
        self._space: Space | None = None
        self._matrix: Matrix | None = None
        self._indexed: set[int] | None = None
        # Records whose passages' vectors the matrix, or the outside index, does not have yet.
        self.pending: dict[int, Record] = {}
        # Where a failure of the outside index is reported: the running search's list.
        self.errors: list[str] = []

    @property
    def nbytes(self) -> int:
        return self.corpus.nbytes + self.statements.nbytes + (self._matrix.nbytes if self._matrix else 0)

    def add(self, records: Sequence[Record]) -> None:
        known = len(self.corpus)
        self.corpus.add(records)
        self.statements.add(self.corpus.records[known:])
        if self._vectorizer:
            self.pending.update((record.seq, record) for record in self.corpus.records[known:])

    def remove(self, seqs: Collection[int]) -> None:
        self.corpus.remove(seqs)
        self.statements.remove(seqs)
        for seq in seqs:
            self.pending.pop(seq, None)
        if self._matrix:
            self._matrix.remove(seqs)
        if self._vectorizer:
            self._vectorizer.spaces.discard(seqs)
        if self._vectorizer and self._indexed is not None:
            self._vectorizer.forget(self._indexed.intersection(seqs))  # Another process may have deleted them.
            self._indexed.difference_update(seqs)

    def holds(self, space: Space) -> bool:
        return space == self._space

    def missing(self) -> list[int]:
        """The `seq`s that lack their passages' vectors or their statements'."""
        return list(self.pending.keys() | self.statements.pending.keys())

    def queue_missing(self) -> None:
        if self._vectorizer and (seqs := self.missing()):
            self._vectorizer.queue([self.corpus.records[self.corpus.row_of[seq]] for seq in seqs], self._owner)

    def catch_up(self) -> None:
        """Do between turns what the next one would begin with."""
        if self._vectorizer and self._space and self._space == self._vectorizer.spaces.current:
            self.collect_vectors(self._space, [])
        self.links.work_ahead(_LINKED_BETWEEN_TURNS)

    def collect_vectors(self, space: Space, errors: list[str]) -> None:
        """Take up the vectors that have reached the log."""
        assert self._vectorizer is not None
        self.errors = errors
        exact = self._vectorizer.index is None
        if space != self._space:
            self.statements.clear_vectors(space.dimensions)
        if space != self._space or exact != (self._matrix is not None):
            self._space = space
            self._start_over(exact=exact)
        try:
            self._collect(space)
        except StorageError as error:
            self._do_without_index(error)

    def _start_over(self, *, exact: bool) -> None:
        assert self._space is not None
        self.pending = {record.seq: record for record in self.corpus.records}
        self._indexed = self._matrix = None
        if exact:
            self._matrix = Matrix(self._space.dimensions)
            self._matrix.reserve(int(self.corpus["passages"].sum()))

    def _collect(self, space: Space) -> None:
        assert self._vectorizer is not None
        index = None if self._matrix else self._vectorizer.index
        if index and self._indexed is None:
            held = index.held(space.name, self.corpus.session_ids())
            # A record newer than this copy of the log is no stray.
            newest = max(self.corpus.row_of, default=0)
            index.remove(space.name, [seq for seq in held.difference(self.corpus.row_of) if seq < newest])
            self._indexed = held.intersection(self.corpus.row_of)
            self.pending = {seq: record for seq, record in self.pending.items() if seq not in held}
        seqs = sorted(self.missing())
        for start in range(0, len(seqs), BATCH):
            stored = self._vectorizer.spaces.read(space, seqs[start : start + BATCH])
            counts = dict(zip(stored, self.corpus["passages"][self.corpus.rows_of(stored)].tolist(), strict=True))
            self.statements.take_vectors(stored, counts)
            usable = [seq for seq in stored if seq in self.pending and len(stored[seq]) >= counts[seq]]
            self._take_passages(space, {seq: stored[seq][: counts[seq]] for seq in usable})

    def _take_passages(self, space: Space, vectors: Mapping[int, Vectors]) -> None:
        assert self._vectorizer is not None
        if self._matrix:
            self._matrix.add(vectors)
        elif (index := self._vectorizer.index) and self._indexed is not None and vectors:
            index.add(space.name, {(self.pending[seq].session_id, seq): passages for seq, passages in vectors.items()})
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

    def nearest(self, vector: Vectors, count: int, hidden: NDArray[np.bool_]) -> list[int]:
        """However many rows are hidden, none takes the place of one that is not."""
        assert self._vectorizer is not None and self._space is not None
        corpus = self.corpus
        wanted = count + int(corpus["passages"][hidden].sum())
        if (index := self._vectorizer.index) and self._indexed is not None:
            if wanted > min(index.most_results, count + _HIDDEN_IN_AN_INDEX) > count:
                return self._scan(vector, count, (~hidden).nonzero()[0])
            wanted = min(wanted, index.most_results)
            try:
                seqs = index.nearest(self._space.name, self.corpus.session_ids(), vector, wanted)
                if len(seqs) < min(wanted, len(self._indexed)):
                    raise StorageError("The index has lost some of this scope's vectors, and will be refilled.")
                return seqs
            except StorageError as error:
                self._do_without_index(error)
        assert self._matrix is not None
        return self._matrix.nearest(vector, count, corpus["seq"][hidden])

    def _scan(self, vector: Vectors, count: int, rows: Rows) -> list[int]:
        """Search these rows exactly, with their vectors read from the log."""
        seqs, counts = self.corpus["seq"][rows], self.corpus["passages"][rows]
        batches = [slice(start, start + BATCH) for start in range(0, len(rows), BATCH)]
        cosines = [np.vecdot(self.fetch(seqs[part].tolist(), counts[part].tolist()), vector) for part in batches]
        best: list[int] = np.repeat(seqs, counts)[np.argsort(-np.concatenate(cosines), kind="stable")[:count]].tolist()
        return best

    def fetch(self, seqs: Sequence[int], counts: Sequence[int]) -> Vectors:
        if self._matrix:
            return self._matrix.fetch(seqs, counts)
        assert self._vectorizer is not None and self._space is not None
        stored = self._vectorizer.spaces.read(self._space, seqs)
        nothing = np.zeros((max(counts, default=0), self._space.dimensions), np.float32)
        parts = [
            stored[seq][:count] if len(stored.get(seq, ())) >= count else nothing[:count]
            for seq, count in zip(seqs, counts, strict=True)
        ]
        return np.concatenate([nothing[:0], *parts])
