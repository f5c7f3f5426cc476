"""How well each item, message and sitting matches a query's terms. The statistics are the scope's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from conversational.recall.catalog import Catalog
from conversational.recall.columns import Rows, Scores
from conversational.recall.query import Query

_K1, _B = 1.2, 0.75
_TERM_BITS = 6
# Rarity is judged as if the scope had this many more messages, or in a new chat no word would look rare.
_IMAGINED_MESSAGES = 20


class Matches:
    """The uses of a query's terms in a catalog. All of this is done while the query is being embedded."""

    def __init__(self, catalog: Catalog, query: Query) -> None:
        layout, count = catalog.layout, len(catalog.items)
        number_of = {code: number for number, term in enumerate(query.terms) for code in term.hashes}
        codes = sorted(number_of)
        positions, found = catalog.postings.find(np.array(codes, np.uint32))
        terms = np.array([number_of[code] for code in codes], np.intp)[found]
        items = catalog.postings.items.values[positions].astype(np.intp)
        self._weights = np.array([term.weight for term in query.terms], np.float32)

        # Sentences repeat their passages' terms, and are not counted again.
        in_passage = layout.is_passage[items]
        messages, their_terms = layout.message[items[in_passage]], terms[in_passage]
        self.in_message, frequency = self._bm25(messages, their_terms, layout.length)
        self.in_sitting = self._bm25(layout.sitting[messages], their_terms, layout.sitting_length)[0]
        nearby = np.append(messages, layout.nearby[:, messages])
        their_terms = np.tile(their_terms, len(layout.nearby) + 1)
        self.nearby = self._bm25(nearby[nearby >= 0], their_terms[nearby >= 0], layout.nearby_length)[0]
        # For each item, whether two terms that follow each other in the query do so in it.
        adjacent = (np.diff(positions) == 1) & (np.diff(terms) == 1) & (np.diff(items) == 0)
        self.phrases = np.minimum(np.bincount(items[1:][adjacent], minlength=count), 2).astype(np.float32)

        items, terms, _ = _distinct(items, terms)
        rarity = _idf(frequency, len(layout.order) + _IMAGINED_MESSAGES)
        # For each item, its share of the terms that the turn before has lent to a follow-up.
        lent = rarity * (self._weights < 1) * (frequency > 0)
        self.carried_over = np.bincount(items, lent[terms] / max(lent.sum(), 1e-9), count).astype(np.float32)
        rarity = rarity * (self._weights == 1)
        self._shared = np.bincount(items, rarity[terms], count).astype(np.float32)
        self._known, self._unknown = float(rarity[frequency > 0].sum()), float(rarity[frequency == 0].sum())
        # For each item, its share of the query's literal terms, if few messages have them.
        is_literal = np.array([term.is_literal for term in query.terms], bool) & (frequency > 0)
        scarcity = is_literal / np.maximum(frequency, 1)
        total = max(float(np.maximum(scarcity, 0.2 * is_literal).sum()), 1e-9)
        self.literals = np.bincount(items, scarcity[terms] / total, count).astype(np.float32)

    def coverage(self, unknown_weight: float) -> Scores:
        """Each item's share of the query's own terms, by rarity.

        A term that no message has counts against them all: the query is probably about something else.
        """
        return self._shared / np.float32(max(self._known + unknown_weight * self._unknown, 1e-9))

    def _bm25(self, documents: Rows, terms: Rows, lengths: Scores) -> tuple[Scores, Scores]:
        """From each use's document and term: each document's share of the best score, and each term's documents."""
        documents, terms, counts = _distinct(documents, terms)
        frequency = np.bincount(terms, minlength=len(self._weights))
        size = max(int(np.count_nonzero(lengths)), 1)
        damping = _K1 * (1 - _B + _B * lengths[documents] * size / max(float(lengths.sum()), 1e-9))
        worth = (self._weights * _idf(frequency, size))[terms] * counts / (counts + damping)
        scores = np.bincount(documents, worth, len(lengths)).astype(np.float32)
        return scores / np.float32(max(scores.max(initial=0), 1e-9)), frequency


def _distinct(documents: Rows, terms: Rows) -> tuple[Rows, Rows, Rows]:
    """Each pair of a document and a term once, and how often it occurs."""
    keys = (documents << _TERM_BITS | terms).astype(np.uint32)
    keys.sort()
    edges = np.ones(len(keys) + 1, bool)
    edges[1:-1] = keys[1:] != keys[:-1]
    starts = edges.nonzero()[0]
    pairs = keys[starts[:-1]].astype(np.intp)
    return pairs >> _TERM_BITS, pairs & ((1 << _TERM_BITS) - 1), starts[1:] - starts[:-1]


def _idf(frequency: Any, documents: int) -> Any:
    return np.log(1 + (documents - frequency + 0.5) / (frequency + 0.5))
