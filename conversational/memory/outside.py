"""Search beside an outside index, which names the nearest passages. Their vectors are then read from the log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conversational.errors import StorageError
from conversational.indexes.base import Index
from conversational.memory.scope import Scope
from conversational.memory.shelf import BATCH, Shelf, Space
from conversational.recall.columns import Mask, Rows, Vectors
from conversational.recall.items import Analysis, Flag

# An index is asked for so many more passages at most, to make up for those that are hidden.
_HIDDEN_IN_AN_INDEX = 1000


def passage_vectors(analysis: Analysis) -> Vectors:
    return analysis.matrix()[: len(analysis.spans(Flag.PASSAGE | Flag.CALL))].astype(np.float32)


def nearest_rows(index: Index, shelf: Shelf, scope: Scope, vector: Vectors, count: int, hidden: Mask) -> Rows:
    """Rows that include the nearest `count` of those that are not hidden. If the index fails, this raises."""
    assert scope.space is not None
    catalog, sessions = scope.catalog, list(scope.summaries)
    try:
        indexed = _reconcile(index, shelf, scope, scope.space)
        wanted = count + int(catalog.layout.passages[:-1][hidden].sum())
        if wanted > min(index.most_results, count + _HIDDEN_IN_AN_INDEX) > count:
            return np.flatnonzero(~hidden)
        wanted = min(wanted, index.most_results)
        seqs = index.nearest(scope.space.name, sessions, vector, wanted)
        if len(seqs) < min(wanted, len(indexed)):
            raise StorageError("The index has lost some of this scope's vectors, and will be refilled.")
    except StorageError:
        scope.indexed = None
        raise
    rows = catalog.rows_of(seqs)
    return rows[~hidden[rows]][:count]


def lent_vectors(shelf: Shelf, scope: Scope, rows: Rows) -> tuple[Rows, NDArray[Any]]:
    """The items of these messages whose vectors the catalog does not hold, and those vectors."""
    catalog, layout = scope.catalog, scope.catalog.layout
    rows = np.unique(rows[rows >= 0])
    rows = rows[catalog.messages["is_embedded"][rows] & (catalog.messages["items"][rows] > 0)]
    items, vectors = list[int](), [np.zeros((0, catalog.dimensions), np.float16)]
    for row, analysis in _analyses(shelf, scope, rows[catalog.items["vector"][layout.first_item[rows]] < 0].tolist()):
        items += layout.items_of(row)
        vectors.append(analysis.matrix())
    return np.array(items, np.intp), np.concatenate(vectors)


def _analyses(shelf: Shelf, scope: Scope, rows: Sequence[int]) -> Iterator[tuple[int, Analysis]]:
    messages = scope.catalog.messages
    kept = shelf.read(scope.space, messages["seq"][list(rows)].tolist())
    for row in rows:
        analysis = kept.get(int(messages["seq"][row]))
        if analysis and analysis.vectors and len(analysis.spans()) == messages["items"][row]:
            yield row, analysis


def _reconcile(index: Index, shelf: Shelf, scope: Scope, space: Space) -> set[int]:
    """Give the index what it lacks of this scope, take out what has been erased, and return what it has."""
    messages = scope.catalog.messages
    embedded = messages["seq"][messages["is_embedded"] & (messages["items"] > 0)]
    if scope.indexed is None:
        held, seqs = index.held(space.name, list(scope.summaries)), set(messages["seq"].tolist())
        newest = max(seqs, default=0)  # A record newer than this copy of the log is no stray.
        index.remove(space.name, [seq for seq in held - seqs if seq < newest])
        scope.indexed = held & seqs
    if len(scope.indexed) != len(embedded):
        rows = scope.catalog.rows_of(set(embedded.tolist()) - scope.indexed).tolist()
        for start in range(0, len(rows), BATCH):
            found = _analyses(shelf, scope, rows[start : start + BATCH])
            if vectors := {scope.catalog.place_of(row): passage_vectors(analysis) for row, analysis in found}:
                index.add(space.name, vectors)
                scope.indexed.update(seq for _, seq in vectors)
    return scope.indexed
