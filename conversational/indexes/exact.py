"""One scope's vectors as a matrix in this process."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from conversational.embedders.base import Vectors
from conversational.recall.columns import Column


class Matrix:
    def __init__(self, dimensions: int) -> None:
        self._vectors = Column(np.float32, dimensions)
        self._seqs = Column(np.int64)
        self._starts: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return self._vectors.nbytes + self._seqs.nbytes + 100 * len(self._starts)

    def reserve(self, passages: int) -> None:
        self._vectors.reserve(passages)

    def add(self, vectors: Mapping[int, Vectors]) -> None:
        if vectors:
            counts = [len(passages) for passages in vectors.values()]
            starts = np.cumsum([len(self._seqs.values), *counts[:-1]])
            self._starts.update(zip(vectors, starts.tolist(), strict=True))
            self._vectors.extend(np.concatenate(list(vectors.values())))
            self._seqs.extend(np.repeat(list(vectors), counts))

    def remove(self, seqs: Collection[int]) -> None:
        kept = ~np.isin(self._seqs.values, list(seqs))
        self._vectors.keep(kept)
        self._seqs.keep(kept)
        held, starts = np.unique(self._seqs.values, return_index=True)
        self._starts = dict(zip(held.tolist(), starts.tolist(), strict=True))

    def nearest(self, vector: Vectors, count: int, hidden: ArrayLike = ()) -> list[int]:
        """The `seq`s of the nearest passages. Those of `hidden` `seq`s come last."""
        # Not BLAS: its threads spin on after the call, and fight the embedder for the processor.
        distances = -np.vecdot(self._vectors.values, vector)
        distances[np.isin(self._seqs.values, hidden)] = np.inf
        best = np.argpartition(distances, count)[:count] if count < len(distances) else np.arange(len(distances))
        seqs: list[int] = self._seqs.values[best[np.argsort(distances[best], kind="stable")]].tolist()
        return seqs

    def fetch(self, seqs: Sequence[int], counts: Sequence[int]) -> Vectors:
        sizes = np.array(counts, np.intp)
        starts = np.repeat(np.array([self._starts.get(seq, -1) for seq in seqs], np.intp), sizes)
        held = starts >= 0
        rows = starts + np.arange(len(starts)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if held.all():
            vectors: Vectors = self._vectors.values.take(rows, axis=0)
            return vectors
        vectors = np.zeros((len(rows), self._vectors.values.shape[1]), np.float32)
        vectors[held] = self._vectors.values[rows[held]]
        return vectors
