"""How well each message, its neighbourhood and its sitting match a query's terms. Statistics are the scope's own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.recall.corpus import REACH, Corpus, Rows
from conversational.recall.query import Query

Scores = NDArray[Any]

_K1, _B = 1.2, 0.75
# Rarity is judged as if the scope had this many more messages, or in a new chat no word would look rare.
_IMAGINED_MESSAGES = 20


class Matches:
    def __init__(self, corpus: Corpus, query: Query) -> None:
        self._corpus, self._query = corpus, query
        self._terms = list(query.terms)
        self._weights = np.array(list(query.terms.values()))
        self._numbers, self._positions, self._rows, self._passages = corpus.occurrences(self._terms)
        order = np.argsort(self._numbers.astype(np.uint8), kind="stable")
        edges = np.searchsorted(self._numbers[order], np.arange(1, len(self._terms)))
        self._rows_by_term: list[Rows] = np.split(self._rows[order], edges) if self._terms else []
        self._frequency = np.array(
            [np.count_nonzero(rows[1:] != rows[:-1]) + bool(len(rows)) for rows in self._rows_by_term]
        )

    def in_message(self) -> Scores:
        return self._bm25(self._rows_by_term, self._corpus["length"], len(self._corpus))

    def in_neighbourhood(self) -> Scores:
        corpus, steps = self._corpus, np.arange(-REACH, REACH + 1)
        line = np.zeros(len(corpus.row_at), np.float32)
        line[corpus.place] = corpus["length"]
        lengths = np.convolve(line, np.ones(len(steps), np.float32), "same")
        places = [(corpus.place[rows][:, None] + steps).ravel() for rows in self._rows_by_term]
        return self._bm25(places, lengths, len(lengths))[corpus.place]

    def in_sitting(self) -> Scores:
        sitting = self._corpus.sitting
        lengths = np.bincount(sitting, self._corpus["length"])
        return self._bm25([sitting[rows] for rows in self._rows_by_term], lengths, len(lengths))[sitting]

    def _bm25(self, uses: list[Rows], lengths: Scores, documents: int) -> Scores:
        scores = np.zeros(documents, np.float32)
        damping = (_K1 * (1 - _B + _B * lengths / max(float(lengths.sum()) / documents, 1e-9))).astype(np.float32)
        for used_in, weight in zip(uses, self._weights.tolist(), strict=True):
            if len(used_in):
                counts = np.bincount(used_in, minlength=documents).astype(np.float32)
                scores += weight * float(_idf(np.count_nonzero(counts != 0), documents)) * counts / (counts + damping)
        return scores

    def phrases(self) -> Scores:
        """The rarity of the query's pairs of terms that stand side by side in each message."""
        scores = np.zeros(len(self._corpus), np.float32)
        adjacent = np.flatnonzero((np.diff(self._positions) == 1) & (self._rows[1:] == self._rows[:-1]))
        pairs = self._numbers[adjacent] * 256 + self._numbers[adjacent + 1]
        wanted = {self._terms.index(first) * 256 + self._terms.index(second) for first, second in self._query.phrases}
        for pair in sorted(wanted.intersection(pairs.tolist())):
            rows = np.unique(self._rows[adjacent[pairs == pair]])
            scores[rows] += np.log((len(scores) + 1) / len(rows))
        return np.log1p(scores)

    def literals(self) -> Scores:
        """The share of the query's literal terms in each message, if few messages have them."""
        scores, total = np.zeros(len(self._corpus), np.float32), 1e-9
        for term, rows, frequency in zip(self._terms, self._rows_by_term, self._frequency.tolist(), strict=True):
            if term in self._query.literals and frequency:
                scores[rows] += 1 / frequency
                total += max(1 / frequency, 0.2)
        return scores / np.float32(total)

    def coverage(self, pool: Rows, starts: Rows, unknown_weight: float) -> Scores:
        """For each passage of `pool`, its share of the query's own terms, by rarity.

        A term that no message has counts against them all: the query is probably about something else.
        """
        size = int(self._corpus["passages"][pool].sum())
        rarity = _idf(self._frequency, len(self._corpus) + _IMAGINED_MESSAGES) * (self._weights == 1)
        rarity = np.where(self._frequency == 0, rarity * unknown_weight, rarity)
        start_of = np.full(len(self._corpus), -1)
        start_of[pool] = starts
        inside = start_of[self._rows] >= 0
        present = np.zeros((len(self._terms), size), np.float32)
        present[self._numbers[inside], start_of[self._rows[inside]] + self._passages[inside]] = 1
        shares: Scores = rarity.astype(np.float32) @ present / max(float(rarity.sum()), 1e-9)
        return shares


def _idf(frequency: Any, documents: int) -> Any:
    return np.log(1 + (documents - frequency + 0.5) / (frequency + 0.5))
