"""List a scope's messages, and the filters that listing shares with searching."""

from __future__ import annotations

import math
from typing import NamedTuple

from conversational.backends.store import Store
from conversational.clock import at_offset
from conversational.inputs import as_count, as_timestamp
from conversational.memory.keys import ScopeKey
from conversational.messages import annotations_of, legible, to_message
from conversational.metadata import Where, as_where, matches
from conversational.records import UNREADABLE, Hit, Hits, Record

_MOST_A_READ = 2000


class Bounds(NamedTuple):
    """Filters on a message. `after` is included, and `before` is not."""

    where: Where | None = None
    after: float | None = None
    before: float | None = None

    @classmethod
    def parse(cls, after: object, before: object, where: object) -> Bounds:
        start = None if after is None else as_timestamp(after, "after")
        return cls(as_where(where), start, None if before is None else as_timestamp(before, "before"))

    def admits(self, record: Record) -> bool:
        is_in_time = (self.after or 0) <= record.at < (math.inf if self.before is None else self.before)
        return is_in_time and matches(annotations_of(record).metadata or {}, self.where)


def page(limit: object, offset: object) -> slice:
    start = as_count(offset, "offset")
    return slice(start, start + as_count(limit, "limit"))


def browse(log: Store, key: ScopeKey, bounds: Bounds, page: slice) -> list[Hit]:
    """It reads from the newest back, and no further than the page."""
    found: list[Record] = []
    below, count = (math.inf if bounds.before is None else bounds.before, 0), min(page.stop, _MOST_A_READ)
    while len(found) < page.stop:
        records = log.newest(key.session_id, key.user_id, below, count)
        found += [record for record in legible(records) if record.role != UNREADABLE and bounds.admits(record)]
        if len(records) < count or records[-1].at < (bounds.after or 0):
            break
        below, count = (records[-1].at, records[-1].seq), min(4 * count, _MOST_A_READ)
    return Hits(map(_listed, found[page]))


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
