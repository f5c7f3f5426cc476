"""Kinds of arrays, and one that grows at its end."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Rows = NDArray[np.intp]
Scores = NDArray[Any]
Vectors = NDArray[np.float32]


class Column:
    """`values` is a view of a larger array, so that appending seldom copies."""

    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self._room: NDArray[Any] = np.empty((0, *shape), dtype)
        self.values = self._room

    @property
    def nbytes(self) -> int:
        return self._room.nbytes

    def extend(self, more: ArrayLike) -> None:
        added = np.asarray(more, self._room.dtype)
        start = len(self.values)
        end = start + len(added)
        if end > len(self._room):
            self.reserve(len(added))
        self._room[start:end] = added
        self.values = self._room[:end]

    def reserve(self, more: int) -> None:
        size = len(self.values)
        if size + more > len(self._room):
            self._room = np.empty(((size + more) * 9 // 8 + 8, *self._room.shape[1:]), self._room.dtype)
            self._room[:size] = self.values
            self.values = self._room[:size]

    def keep(self, mask: NDArray[np.bool_]) -> None:
        kept = self.values[mask]
        self.values = self._room[:0]
        self.extend(kept)
