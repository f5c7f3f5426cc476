"""List a scope's messages, and the filters that listing shares with searching."""

from __future__ import annotations

import math
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from conversational.backends.store import Store
from conversational.calls import listed_text
from conversational.clock import at_offset
from conversational.inputs import as_count, as_timestamp
from conversational.memory.keys import ScopeKey
from conversational.memory.policy import Policy
from conversational.messages import annotations_of, legible, to_message
from conversational.metadata import Where, as_where, matches
from conversational.records import ACTION, UNREADABLE, Hit, Hits, Record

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

    def since(self, oldest: float) -> Bounds:
        return self._replace(after=oldest) if oldest > (self.after or 0) else self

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


def history(log: Store, policy: Policy, session_id: str, count: int | None) -> list[BaseMessage]:
    """It reads further back for as many records as are left out."""
    size = count
    while True:
        read = log.read(session_id) if size is None else log.ends(session_id, min(size, 2**62), latest=True)
        records = [record for record in legible(policy.unexpired(read)) if record.role not in (UNREADABLE, ACTION)]
        if count is None or size is None or len(records) >= count or len(read) < size:
            return list(map(to_message, records[0 if count is None else max(0, len(records) - count) :]))
        size = 2 * size + 8


def _listed(record: Record) -> Hit:
    annotations = annotations_of(record)
    return Hit(
        to_message(record),
        listed_text(record),
        at=at_offset(record.at, annotations.offset),
        session_id=record.session_id,
        turn_id=record.turn_id,
        metadata=dict(annotations.metadata or {}),
        _seq=record.seq,
    )
