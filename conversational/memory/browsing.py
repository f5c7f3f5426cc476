"""List a scope's messages, and the filters that listing shares with searching."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from conversational.clock import at_offset
from conversational.inputs import as_count, as_timestamp
from conversational.memory.scope import Scope
from conversational.messages import annotations_of, to_message
from conversational.metadata import Where, as_where
from conversational.records import UNREADABLE, Hit, Hits, Record


class Bounds(NamedTuple):
    """The arguments of `Scope.outside`."""

    where: Where | None = None
    after: float | None = None
    before: float | None = None

    @classmethod
    def parse(cls, after: object, before: object, where: object) -> Bounds:
        start = None if after is None else as_timestamp(after, "after")
        return cls(as_where(where), start, None if before is None else as_timestamp(before, "before"))


def page(limit: object, offset: object) -> slice:
    start = as_count(offset, "offset")
    return slice(start, start + as_count(limit, "limit"))


def browse(scope: Scope, bounds: Bounds, page: slice) -> list[Hit]:
    outside = scope.outside(*bounds)
    records = (record for record in scope.records() if record.seq not in outside and record.role != UNREADABLE)
    return Hits(map(_listed, heapq.nlargest(page.stop, records, key=lambda record: (record.at, record.seq))[page]))


def _listed(record: Record) -> Hit:
    annotations = annotations_of(record)
    return Hit(
        to_message(record),
        record.text,
        at=at_offset(record.at, annotations.offset),
        session_id=record.session_id,
        turn_id=record.turn_id,
        metadata=dict(annotations.metadata or {}),
        _seq=record.seq,
    )
