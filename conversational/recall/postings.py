"""Where each term occurs in a catalog."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.recall.columns import Column, Mask, Rows, ranges

_UNSORTED_TERMS = 3000


class Postings:
    """All items' term hashes, end to end. A sorted index covers all but the latest of them, which are scanned."""

    def __init__(self) -> None:
        self.terms, self.items = Column(np.uint32), Column(np.int32)
        # Each indexed term with its position, in one number.
        self._index: NDArray[np.uint64] = np.empty(0, np.uint64)
        self._has_been_searched = False

    @property
    def nbytes(self) -> int:
        return self.terms.nbytes + self.items.nbytes + 8 * len(self.terms.values)

    def add(self, terms: NDArray[Any], counts: NDArray[Any], first_item: int) -> None:
        self.terms.extend(terms)
        self.items.extend(np.arange(first_item, first_item + len(counts), dtype=np.int32).repeat(counts))

    def keep(self, items: Mask) -> None:
        kept = items[self.items.values]
        self.terms.keep(kept)
        self.items.keep(kept)
        self.items.values[:] = (items.cumsum(dtype=np.int32) - 1)[self.items.values]
        self._index = self._index[:0]

    def sort(self) -> None:
        """Bring the index up to date, if that is due."""
        terms = self.terms.values
        if len(terms) - len(self._index) > _UNSORTED_TERMS + len(terms) // 64:
            self._index = terms.astype(np.uint64)
            self._index <<= np.uint64(32)
            self._index |= np.arange(len(terms), dtype=np.uint32)
            self._index.sort()

    def find(self, wanted: NDArray[np.uint32]) -> tuple[Rows, Rows]:
        """Each use of any of these sorted terms, in order: its position, and which of them it is."""
        if self._has_been_searched:  # For one query, scanning is quicker than sorting.
            self.sort()
        self._has_been_searched = True
        indexed, lowest = len(self._index), wanted.astype(np.uint64) << np.uint64(32)
        starts, ends = self._index.searchsorted(lowest), self._index.searchsorted(lowest | np.uint64(0xFFFFFFFF))
        old = self._index[ranges(starts, ends - starts)].astype(np.uint32)
        old.sort()
        is_likely = np.zeros(1 << 16, bool)
        is_likely[wanted.astype(np.uint16)] = True
        new = np.flatnonzero(is_likely[self.terms.values[indexed:].astype(np.uint16)]) + indexed
        new = new[(self.terms.values[new] == wanted[:, None]).any(axis=0)]
        positions: Rows = np.concatenate([old, new])
        return positions, wanted.searchsorted(self.terms.values[positions])
