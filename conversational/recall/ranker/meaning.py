"""How near in meaning each candidate is to a query.

All messages of one conversation resemble each other, so vectors are compared after the conversation's mean is taken
away, and scores are in standard deviations. Both come from a sample, whatever the conversation's size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Rows, Scores, Vectors
from conversational.recall.ranker.corpus import Corpus
from conversational.recall.ranker.query import CONTEXT_WEIGHT
from conversational.records import Record

_SAMPLE = 192
# A few messages have no mean to speak of: it is shrunk as if this many neutral ones were among them.
_NEUTRAL_MESSAGES = 4
_LEAST_SPREAD = 0.05


class VectorSource(Protocol):
    def fetch(self, seqs: Sequence[int], counts: Sequence[int]) -> Vectors:
        """The records' passage vectors, end to end; zeros for a record that has none yet."""


class Meaning:
    """`asked` has the query's vector, then that of its `subject` if it has one. It is empty without an embedder."""

    def __init__(
        self, corpus: Corpus, source: VectorSource, asked: Sequence[Vectors], context: Sequence[Record]
    ) -> None:
        self._corpus, self._source = corpus, source
        self._own = self.query = asked[0] if asked else None
        if len(asked) > 1:
            self.query = _unit(asked[1] + CONTEXT_WEIGHT * asked[0])
        rows = corpus.rows_of(record.seq for record in context)
        if self.query is not None and len(rows):
            self.query = _unit(self.query + CONTEXT_WEIGHT * _unit(self._fetch(rows).sum(axis=0)))

    def _fetch(self, rows: Rows) -> Vectors:
        return self._source.fetch(self._corpus["seq"][rows].tolist(), self._corpus["passages"][rows].tolist())

    def cosine_of(self, row: int) -> float | None:
        """The plain cosine of one message's first passage, if both have their vectors."""
        if self._own is None:
            return None
        vector = self._fetch(np.array([row]))[0]
        return float(np.clip(vector @ self._own, -1, 1)) if vector.any() else None

    def measure(self, rows: Rows) -> None:
        self._size = size = len(rows)
        passages = int(self._corpus["passages"][rows].sum())
        self.by_passage: Scores = np.zeros(passages, np.float32)
        self.score = self.cosine = self.context_cosine = np.zeros(size, np.float32)
        self.known: NDArray[np.bool_] = np.zeros(size, bool)
        if self.query is None or self._own is None:
            return
        # The sample follows the candidates in one matrix, so that each product is taken once.
        sampled = min(len(self._corpus), _SAMPLE)
        rows = np.concatenate([rows, np.arange(sampled) * len(self._corpus) // sampled])
        counts = self._corpus["passages"][rows]
        self._starts = counts.cumsum() - counts
        self._vectors = self._fetch(rows)
        self._mean = self._vectors[passages:].sum(axis=0) / (len(self._vectors) - passages + _NEUTRAL_MESSAGES)
        own, in_context, self._to_mean = (np.vecdot(self._vectors, v) for v in (self._own, self.query, self._mean))
        self._lengths = np.sqrt(np.maximum(1 - 2 * self._to_mean + self._mean @ self._mean, 1e-6))

        self.known = np.vecdot(self._vectors[:passages], self._vectors[:passages])[self._starts[:size]] > 0
        self.cosine, self.context_cosine = (np.maximum.reduceat(c, self._starts)[:size] for c in (own, in_context))
        centred = self._centred(in_context, self.query)
        self.by_passage = centred[:passages]
        # The best passage finds a fact in a long message; the mean stops length alone from winning.
        best, overall = np.maximum.reduceat(centred, self._starts), np.add.reduceat(centred, self._starts) / counts
        self.score = (self._standard(best) + self._standard(overall)) / 2

    def likeness_to(self, candidates: Rows) -> Scores:
        """Nearness to the given candidates taken together: the query, as its first hits would have put it."""
        candidates = candidates[self.known[candidates]]
        if not len(candidates):
            return np.zeros(self._size, np.float32)
        spans = zip(self._starts[candidates].tolist(), self._starts[candidates + 1].tolist(), strict=True)
        best = [start + self.by_passage[start:end].argmax() for start, end in spans]
        target = self._vectors[best].sum(axis=0) / len(best)
        centred = self._centred(np.vecdot(self._vectors, target), target)
        return np.where(self.known, self._standard(np.maximum.reduceat(centred, self._starts)), np.float32(0))

    def cosine_between(self, first: int, others: int | Rows) -> Scores:
        """The plain cosine between candidates' first passages."""
        if not self.known[first]:
            return np.zeros(np.shape(others), np.float32)
        cosines: Scores = np.vecdot(self._vectors[self._starts[others]], self._vectors[self._starts[first]])
        return cosines

    def _centred(self, products: Scores, target: Vectors) -> Scores:
        """Each passage's cosine with `target` once the mean is taken from both, given their plain products."""
        direction = target - self._mean
        length = max(float(direction @ direction) ** 0.5, 1e-9)
        centred: Scores = (products - self._to_mean - float(self._mean @ direction)) / (self._lengths * length)
        return centred

    def _standard(self, values: Scores) -> Scores:
        """The candidates' values, in standard deviations of the sample's."""
        sample = values[self._size :]
        mean = float(sample.sum()) / len(sample)
        spread = max(float(sample @ sample) / len(sample) - mean**2, _LEAST_SPREAD**2) ** 0.5
        standard: Scores = (values[: self._size] - mean) / spread
        return standard.astype(np.float32)


def _unit(vector: Vectors) -> Vectors:
    return vector / np.float32(max(float(vector @ vector) ** 0.5, 1e-9))
