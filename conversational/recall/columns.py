"""Kinds of arrays, arrays that grow at their end, and products with stored vectors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numkong
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from conversational.concurrency import in_background

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]
Scores = NDArray[Any]
Vectors = NDArray[np.float32]

_WORTH_TWO_THREADS = 4000


class Column:
    """`values` is a view of a larger array, so that appending seldom copies."""

    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self._room: NDArray[Any] = np.empty((0, *shape), dtype)
        self.values = self._room

    @property
    def nbytes(self) -> int:
        return self._room.nbytes

    def extend(self, more: NDArray[Any]) -> None:
        start, end = len(self.values), len(self.values) + len(more)
        if end > len(self._room):
            self.reserve(len(more) + end // 8)
        self._room[start:end] = more
        self.values = self._room[:end]

    def reserve(self, more: int) -> None:
        size = len(self.values)
        if size + more > len(self._room):
            self._room = np.empty((size + more + 8, *self._room.shape[1:]), self._room.dtype)
            self._room[:size] = self.values
            self.values = self._room[:size]

    def keep(self, mask: Mask) -> None:
        """Only what follows the first gap is moved."""
        if not mask.all():
            first = int(mask.argmin())
            kept, self.values = self.values[first:][mask[first:]], self._room[:first]
            self.extend(kept)


class Table:
    """Columns of one length, by name."""

    def __init__(self, types: Mapping[str, DTypeLike]) -> None:
        self._columns = {name: Column(dtype) for name, dtype in types.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name].values

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())).values)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def extend(self, records: NDArray[Any] | None = None, **more: NDArray[Any]) -> None:
        """Each column comes from `more`, or else from that field of `records`."""
        for name, column in self._columns.items():
            column.extend(more[name] if name in more or records is None else records[name])

    def keep(self, mask: Mask) -> None:
        for column in self._columns.values():
            column.keep(mask)


def products(vectors: NDArray[Any], directions: ArrayLike) -> Scores:
    """A row for each direction, with its dot product with each float16 vector.

    NumPy is ten times slower at that, and its threads spin on afterwards, which slows the embedder.
    """
    asked = np.asarray(directions, np.float16)
    if not len(vectors) or not len(asked):
        return np.zeros((len(asked), len(vectors)), np.float32)
    found = np.empty((len(vectors), len(asked)), np.float32)
    if len(vectors) < _WORTH_TWO_THREADS:
        numkong.cdist(vectors, asked, "dot", out=found)
    else:
        half = len(vectors) // 2
        first = in_background(lambda: numkong.cdist(vectors[:half], asked, "dot", out=found[:half]))
        numkong.cdist(vectors[half:], asked, "dot", out=found[half:])
        first.result()
    return np.ascontiguousarray(found.T)


def lengths_of(vectors: NDArray[Any]) -> Scores:
    """As `products` sees them. That of a vector of zeros is taken to be 1."""
    narrow = np.asarray(vectors, np.float16)
    squares = np.asarray(numkong.dot(narrow, narrow), np.float32).reshape(-1)
    return np.sqrt(np.where(squares > 0, squares, np.float32(1)))


def unit(vectors: NDArray[Any]) -> Vectors:
    wide = vectors.astype(np.float32)
    scaled: Vectors = wide / np.maximum(np.sqrt(np.vecdot(wide, wide)), np.float32(1e-9))[..., None]
    return scaled


def on_the_scale(values: Scores, none: float, related: float, most: float, top: float = 1.0) -> Scores:
    """Similarities, by two straight lines: `none` maps to 0, `related` to 0.5, and `most` to `top`.

    `np.interp` gives the same, but is slower on a large scope.
    """
    lower, upper = values.clip(none, related), values.clip(related, most)
    scaled: Scores = (lower - none) / (2 * (related - none)) + (upper - related) * ((top - 0.5) / (most - related))
    return scaled


def ranges(starts: Rows, counts: Rows) -> Rows:
    """The numbers from each start on, so many of each, end to end."""
    spread: Rows = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return spread


def best_of(scores: Scores, count: int) -> Rows:
    """The positions of the highest finite scores, best first."""
    rows = np.flatnonzero(scores > -np.inf)
    if count < len(rows):
        rows = rows[np.argpartition(-scores[rows], count)[:count]]
    return rows[np.argsort(-scores[rows], kind="stable")]
