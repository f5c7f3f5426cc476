"""Whole sessions in RAM: for a backend that can only be read whole, and for work that needs all of a session's text."""

from __future__ import annotations

import bisect
import heapq
import math
import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from conversational.backends.base import Backend
from conversational.backends.store import Places, Store
from conversational.concurrency import ForkAware
from conversational.records import Record, Session

_seq, _time = attrgetter("seq"), attrgetter("at", "seq")
_VECTORS_A_CALL = 500


class _Copy(NamedTuple):
    records: list[Record]
    edits: int
    nbytes: int


class Mirror(ForkAware):
    """Drops the sessions used longest ago once they exceed `max_bytes`. The latest one always stays."""

    def __init__(self, backend: Backend, max_bytes: int) -> None:
        self._backend, self._max_bytes = backend, max_bytes
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._copies: OrderedDict[str, _Copy] = OrderedDict()
        self._nbytes = 0

    def records(self, summary: Session) -> list[Record]:
        """The session as this summary has it. Only what has been added is read, unless something else has changed."""
        copy = self._copies.get(summary.session_id)
        if copy and copy.edits == summary.edits:
            last = copy.records[-1].seq if copy.records else 0
            copy = self._extended(copy, summary, last) if last < summary.last_seq else copy
        if not copy or (len(copy.records), copy.edits) != (summary.messages, summary.edits):
            copy = self._extended(_Copy([], summary.edits, 0), summary, 0)
        self._keep(summary.session_id, copy)
        return copy.records

    def discard(self, session_id: str, seqs: Collection[int]) -> None:
        """Let go of what this process has erased."""
        if copy := self._copies.get(session_id):
            gone = set(seqs)
            kept = [record for record in copy.records if record.seq not in gone]
            self._keep(session_id, _Copy(kept, copy.edits, _weight(kept)))

    def _extended(self, copy: _Copy, summary: Session, after: int) -> _Copy:
        """Anything later than the summary could be of another session of the same id."""
        added = [record for record in self._backend.read(summary.session_id, after) if record.seq <= summary.last_seq]
        return _Copy(copy.records + added, copy.edits, copy.nbytes + _weight(added))

    def _keep(self, session_id: str, copy: _Copy) -> None:
        with self._lock:
            old = self._copies.pop(session_id, None)
            self._copies[session_id] = copy
            self._nbytes += copy.nbytes - (old.nbytes if old else 0)
            while self._nbytes > self._max_bytes and len(self._copies) > 1:
                self._nbytes -= self._copies.popitem(last=False)[1].nbytes


class ListedStore(Store):
    """A store that has each session as a list in RAM."""

    def __init__(self) -> None:
        # For each session, a `seq` and a time that no record up to it is older than. Erasing keeps that true.
        self._earliest: dict[str, tuple[int, float]] = {}

    @abstractmethod
    def _lists(self, session_ids: Collection[str]) -> Mapping[str, Sequence[Record]]:
        """The records of those of these sessions that exist."""

    def ends(self, session_id: str, count: int, *, latest: bool) -> list[Record]:
        records = self._lists([session_id]).get(session_id, [])
        return list(records[max(0, len(records) - count) :] if latest else records[:count])

    def fetch(self, places: Places) -> list[Record]:
        found = []
        for session_id, records in self._lists(places).items():
            for seq in places[session_id]:
                position = bisect.bisect_left(records, seq, key=_seq)
                found += [record for record in records[position : position + 1] if record.seq == seq]
        return found

    def find(self, session_id: str, ids: Collection[str]) -> list[Record]:
        return [record for record in self._lists([session_id]).get(session_id, []) if record.id in ids]

    def newest(self, session_id: str | None, user_id: str | None, below: tuple[float, int], count: int) -> list[Record]:
        names = [session_id] if session_id else [summary.session_id for summary in self.sessions(user_id=user_id)]
        records = (record for own in self._lists(names).values() for record in own if _time(record) < below)
        return heapq.nlargest(count, records, key=_time)

    def older(self, before: float, count: int, session_id: str | None = None) -> list[Record]:
        """It lists the sessions, and reads those that have grown or that have such records."""
        found: list[Record] = []
        summaries = self.sessions(session_id=session_id)
        for summary in summaries:
            name = summary.session_id
            last_seq, earliest = self._earliest.get(name, (0, math.inf))
            if len(found) < count and (earliest < before or summary.last_seq > last_seq):
                records = self._lists([name]).get(name, [])
                self._earliest[name] = summary.last_seq, min((record.at for record in records), default=math.inf)
                found += [record for record in records if record.at < before]
        if session_id is None:
            self._earliest = {s.session_id: known for s in summaries if (known := self._earliest.get(s.session_id))}
        return found[:count]

    def derived(self, after: Mapping[str, int], count: int, space: str) -> list[tuple[int, str, bytes | None]]:
        places = []
        for session_id, records in self._lists(after).items():
            start = bisect.bisect_right(records, after[session_id], key=_seq)
            places += [(record.seq, session_id) for record in records[start : start + count]]
        data: dict[int, bytes] = {}
        for start in range(0, len(places), _VECTORS_A_CALL):
            data |= self.read_vectors(space, [seq for seq, _ in places[start : start + _VECTORS_A_CALL]])
        return [(seq, session_id, data.get(seq)) for seq, session_id in places]

    @contextmanager
    def holding(self, places: Places) -> Iterator[list[Record]]:
        yield self.fetch(places)


def _weight(records: Sequence[Record]) -> int:
    return sum(record.text.__sizeof__() + len(record.extra) + 500 for record in records)
