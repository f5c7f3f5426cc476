"""How well each message, its neighbourhood and its sitting match a query's terms. Statistics are the scope's own."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from conversational.recall.columns import Rows, Scores
from conversational.recall.ranker.corpus import REACH, Corpus
from conversational.recall.ranker.query import Query

_K1, _B = 1.2, 0.75
_STEPS = np.arange(-REACH, REACH + 1)
_TERM_ROOM = 1 << 8
# Rarity is judged as if the scope had this many more messages, or in a new chat no word would look rare.
_IMAGINED_MESSAGES = 20


class Matches:
    def __init__(self, corpus: Corpus, query: Query) -> None:
        self._corpus, self._query = corpus, query
        self._terms = list(query.terms)
        self._weights = np.array(list(query.terms.values()))
        self._numbers, self._positions, self._rows, self._passages = corpus.occurrences(self._terms)
        self._in_message, self._frequency = self._bm25(self._numbers, self._rows, corpus["length"])

    def in_message(self) -> Scores:
        return self._in_message

    def in_neighbourhood(self) -> Scores:
        corpus = self._corpus
        places = (corpus.place[self._rows][:, None] + _STEPS).ravel()
        return self._bm25(self._numbers.repeat(len(_STEPS)), places, corpus.neighbourhood_length)[0][corpus.place]

    def in_sitting(self) -> Scores:
        corpus = self._corpus
        return self._bm25(self._numbers, corpus.sitting[self._rows], corpus.sitting_length)[0][corpus.sitting]

    def _bm25(self, numbers: Rows, documents: Rows, lengths: Scores) -> tuple[Scores, Scores]:
        """From each use's term and document: the documents' scores, and how many documents have each term."""
        keys = (documents * _TERM_ROOM + numbers).astype(np.int32 if len(lengths) < 2**23 else np.int64)
        keys.sort()
        edges = np.ones(len(keys) + 1, bool)
        edges[1:-1] = keys[1:] != keys[:-1]
        starts = edges.nonzero()[0]
        counts, distinct = starts[1:] - starts[:-1], keys[starts[:-1]].astype(np.intp)
        documents, numbers = distinct >> 8, distinct & (_TERM_ROOM - 1)
        frequency = np.bincount(numbers, minlength=len(self._terms))
        damping = _K1 * (1 - _B) + lengths[documents] * (_K1 * _B * len(lengths) / max(float(lengths.sum()), 1e-9))
        worth = (self._weights * _idf(frequency, len(lengths)))[numbers] * counts / (counts + damping)
        return np.bincount(documents, worth, len(lengths)).astype(np.float32), frequency

    def phrases(self) -> Scores:
        """The rarity of the query's pairs of terms that stand side by side in each message."""
        scores = np.zeros(len(self._corpus), np.float32)
        adjacent = np.flatnonzero((np.diff(self._positions) == 1) & (self._rows[1:] == self._rows[:-1]))
        pairs = self._numbers[adjacent] * _TERM_ROOM + self._numbers[adjacent + 1]
        wanted = {
            self._terms.index(first) * _TERM_ROOM + self._terms.index(second) for first, second in self._query.phrases
        }
        for pair in sorted(wanted.intersection(pairs.tolist())):
            rows = self._rows[adjacent[pairs == pair]]
            scores[rows] += math.log((len(scores) + 1) / len(set(rows.tolist())))
        return np.log1p(scores)

    def literals(self) -> Scores:
        """The share of the query's literal terms in each message, if few messages have them."""
        scores, total = np.zeros(len(self._corpus), np.float32), 1e-9
        for number, (term, frequency) in enumerate(zip(self._terms, self._frequency.tolist(), strict=True)):
            if term in self._query.literals and frequency:
                scores[self._rows[self._numbers == number]] += 1 / frequency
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
