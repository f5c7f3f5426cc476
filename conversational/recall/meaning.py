"""How near in meaning each candidate is to a query.

All messages of one conversation resemble each other, so vectors are compared after the conversation's mean is taken
away, and scores are in standard deviations. Both come from a sample, whatever the conversation's size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from conversational.recall.corpus import Corpus, Rows
from conversational.recall.keywords import Scores
from conversational.recall.query import CONTEXT_WEIGHT
from conversational.records import Record

Vectors = NDArray[np.float32]

_SAMPLE = 192
# A few messages have no mean to speak of: it is shrunk as if this many neutral ones were among them.
_NEUTRAL_MESSAGES = 4
_LEAST_SPREAD = 0.05


class VectorSource(Protocol):
    def fetch(self, seqs: Sequence[int], counts: Sequence[int]) -> Vectors:
        """The records' passage vectors, end to end; zeros for a record that has none yet."""


class Meaning:
    def __init__(self, corpus: Corpus, source: VectorSource, asked: Sequence[Vectors], context: Sequence[Record]) -> None:
        self._corpus, self._source = corpus, source
        self._own = self.query = asked[0] if asked else None
        if len(asked) > 1:
            self.query = _unit(asked[1] + CONTEXT_WEIGHT * asked[0])
        rows = np.array([corpus.row_of[record.seq] for record in context if record.seq in corpus.row_of], np.intp)
        if self.query is not None and len(rows):
            self.query = _unit(self.query + CONTEXT_WEIGHT * _unit(self._fetch(rows).sum(axis=0)))

    def _fetch(self, rows: Rows) -> Vectors:
        return self._source.fetch(self._corpus["seq"][rows].tolist(), self._corpus["passages"][rows].tolist())

    def measure(self, rows: Rows, starts: Rows) -> None:
        counts = self._corpus["passages"][rows]
        self._starts = starts
        self.by_passage: Scores = np.zeros(int(counts.sum()), np.float32)
        self.score = self.cosine = self.context_cosine = np.zeros(len(rows), np.float32)
        self.known: NDArray[np.bool_] = np.zeros(len(rows), bool)
        if self.query is None or self._own is None:
            return
        self._vectors = self._fetch(rows)
        self.known = np.vecdot(self._vectors, self._vectors)[starts] > 0
        sampled = np.linspace(0, len(self._corpus) - 1, min(len(self._corpus), _SAMPLE)).astype(np.intp)
        sample_counts = self._corpus["passages"][sampled]
        self._sample_starts = np.cumsum(sample_counts) - sample_counts
        self._sample = self._fetch(sampled)
        self._mean = np.ones(len(self._sample), np.float32) @ self._sample / (len(self._sample) + _NEUTRAL_MESSAGES)

        self.cosine = np.maximum.reduceat(self._vectors @ self._own, starts)
        self.context_cosine = np.maximum.reduceat(self._vectors @ self.query, starts)
        self.by_passage, in_sample = self._centred_cosines(self.query)
        overall = _standard(
            np.add.reduceat(self.by_passage, starts) / counts,
            np.add.reduceat(in_sample, self._sample_starts) / sample_counts,
        )
        # The best passage finds a fact in a long message; the mean stops length alone from winning.
        self.score = (self._standard_best(self.by_passage, in_sample) + overall) / 2

    def likeness_to(self, candidates: Rows) -> Scores:
        """Nearness to the given candidates taken together: the query, as its first hits would have put it."""
        candidates = candidates[self.known[candidates]]
        if not len(candidates):
            return np.zeros(len(self.known), np.float32)
        ends = np.append(self._starts[1:], len(self.by_passage))
        best = [self._starts[n] + self.by_passage[self._starts[n] : ends[n]].argmax() for n in candidates]
        return self._standard_best(*self._centred_cosines(self._vectors[best].mean(axis=0))) * self.known

    def cosines_to(self, candidate: int) -> Scores:
        """The plain cosine between one candidate's first passage and each one's."""
        if not self.known[candidate]:
            return np.zeros(len(self.known), np.float32)
        cosines: Scores = self._vectors @ self._vectors[self._starts[candidate]]
        return cosines[self._starts]

    def _centred_cosines(self, target: Vectors) -> list[Scores]:
        direction, mean = _unit(target - self._mean), self._mean
        results = []
        for vectors in (self._vectors, self._sample):
            lengths = np.sqrt(np.maximum(1 - 2 * (vectors @ mean) + mean @ mean, 1e-6))
            results.append((vectors @ direction - mean @ direction) / lengths)
        return results

    def _standard_best(self, in_pool: Scores, in_sample: Scores) -> Scores:
        return _standard(
            np.maximum.reduceat(in_pool, self._starts), np.maximum.reduceat(in_sample, self._sample_starts)
        )


def _standard(values: Scores, sample: Scores) -> Scores:
    standard: Scores = (values - sample.mean()) / max(float(sample.std()), _LEAST_SPREAD)
    return standard.astype(np.float32)


def _unit(vector: Vectors) -> Vectors:
    return vector / np.float32(max(float(vector @ vector) ** 0.5, 1e-9))
