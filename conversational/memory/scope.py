"""One session's records, or all of one user's, as this process holds them."""

from __future__ import annotations

import bisect
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from conversational.backends.base import Backend, Revision, changes_of
from conversational.messages import annotations_of, readable
from conversational.metadata import Metadata, Where, matches
from conversational.recall.branches import Lineage
from conversational.records import UNREADABLE, Record, Session

logger = logging.getLogger("conversational")


class ScopeKey(NamedTuple):
    """Exactly one of the two is set."""

    session_id: str | None
    user_id: str | None

    @classmethod
    def widest(cls, session_id: str | None, user_id: str | None) -> ScopeKey:
        return cls(None, user_id) if user_id else cls(session_id, None)


class ScopeIndex(Protocol):
    """What is derived from a scope's records in order to search them."""

    @property
    def nbytes(self) -> int: ...

    def add(self, records: Sequence[Record]) -> None: ...

    def remove(self, seqs: Collection[int]) -> None: ...

    def catch_up(self) -> None: ...


class Scope:
    """It is changed in place, by whoever holds `lock`. `ScopeCache` hands it out."""

    def __init__(self, key: ScopeKey) -> None:
        self.key = key
        self.lock = threading.RLock()
        # What the log last said of each session, and of the user.
        self.summaries: dict[str, Session] = {}
        self.revision: Revision | None = None
        # Each session's records, in order, and by their ids.
        self.sessions: dict[str, list[Record]] = {}
        self.by_id: dict[str, dict[str, Record]] = {}
        self.lineage = Lineage()
        # How often records have come or gone, and how often they have gone.
        self.version = self.removals = 0
        # The highest `seq` that has been held, and those of the records that could not be read.
        self.last_seq = 0
        self.unreadable: set[int] = set()
        # Each session's stored notes, as the backend has them; and what has been made of them since they changed.
        self.note_rows: dict[str, dict[str, str]] = {}
        self.notebook: Any = None
        # For each session, the records whose attachments its latest turn replayed, until that turn finishes. If it
        # never does, a provider may have refused them, and they are not replayed again.
        self.replayed: dict[str, set[int]] = {}
        self.refused: set[int] = set()
        # Reading history needs no index, so it is attached by the first search.
        self.index: ScopeIndex | None = None
        self._by_metadata: dict[str, tuple[Metadata, set[int]]] = {}
        self._latest: Record | None = None
        self._record_bytes = 0

    @property
    def owner(self) -> str:
        return self.key.user_id or self.key.session_id or ""

    @property
    def nbytes(self) -> int:
        return self._record_bytes + 500 * len(self.summaries) + 3000 + (self.index.nbytes if self.index else 0)

    @property
    def latest_offset(self) -> int:
        """The offset from UTC of the latest message, which is taken for the present one's."""
        return annotations_of(self._latest).offset if self._latest else 0

    def records(self) -> Iterator[Record]:
        for records in self.sessions.values():
            yield from records

    def find(self, session_id: str, seq: int) -> Record | None:
        records = self.sessions.get(session_id, [])
        position = bisect.bisect_left(records, seq, key=_seq)
        return records[position] if position < len(records) and records[position].seq == seq else None

    def lookup(self, wanted: str) -> Record | None:
        """The latest message that has this id, or else these words."""
        named = [by_id[wanted] for by_id in self.by_id.values() if wanted in by_id]
        quoted = (record for record in self.records() if wanted.casefold() in record.text.casefold())
        return max(named or quoted, key=_time, default=None)

    def outside(self, where: Where | None, after: float | None = None, before: float | None = None) -> set[int]:
        """The `seq`s that these filters leave out."""
        seqs: set[int] = set()
        for metadata, members in self._by_metadata.values() if where else ():
            if not matches(metadata, where):
                seqs |= members
        if after is not None:
            seqs.update(record.seq for record in self.records() if record.at < after)
        if before is not None:
            seqs.update(record.seq for record in self.records() if record.at >= before)
        return seqs

    def attach(self, index: ScopeIndex) -> None:
        index.add(sorted(self.records()))
        self.index = index

    def refresh(self, log: Backend) -> None:
        """Read what has changed in the log. The cost follows the changes, and not the size of the scope."""
        if self.key.user_id:
            changed, is_all, revision = changes_of(log, self.key.user_id, self.revision)
        else:
            changed, is_all, revision = log.sessions(session_id=self.key.session_id), True, None
        deleted = self.summaries.keys() - {summary.session_id for summary in changed} if is_all else set()
        gone = [record for name in deleted for record in self.sessions.get(name, ())]
        new: list[Record] = []
        notes: dict[str, dict[str, str]] = {name: {} for name in deleted if name in self.note_rows}
        for summary in changed:
            known = self.summaries.get(summary.session_id)
            left, came = self._compare(log, summary, edited=known is not None and known.edits != summary.edits)
            gone += left
            new += came
            has_notes = summary.note_writes or summary.session_id in self.note_rows
            if has_notes and (left or not known or known.note_writes != summary.note_writes):
                notes[summary.session_id] = log.read_notes(summary.session_id)
        # Nothing is changed until all has been read, so a failure above leaves the scope as it was.
        self._remove(gone)
        self._add(sorted(new))
        for name in deleted:
            del self.summaries[name]
            self.replayed.pop(name, None)
        self.summaries.update((summary.session_id, summary) for summary in changed)
        self.revision = revision
        if notes:
            self.note_rows = {name: rows for name, rows in (self.note_rows | notes).items() if rows}
            self.notebook = None

    def _compare(self, log: Backend, summary: Session, *, edited: bool) -> tuple[list[Record], list[Record]]:
        """The records that have left a session, and those that have come. A `seq` only rises, and is never reused."""
        held = self.sessions.get(summary.session_id, [])
        last = held[-1].seq if held else 0
        if not edited:
            kept = bisect.bisect_right(held, summary.last_seq, key=_seq)
            if kept == summary.messages and (held[kept - 1].seq if kept else 0) == summary.last_seq:
                return held[kept:], []
            added = [readable(record) for record in log.read(summary.session_id, last)]
            if not held or len(held) + sum(record.seq <= summary.last_seq for record in added) == summary.messages:
                return [], added
        now = [readable(record) for record in log.read(summary.session_id)]
        same = set(held).intersection(now)
        return [record for record in held if record not in same], [record for record in now if record not in same]

    def _add(self, records: Sequence[Record]) -> None:
        if not records:
            return
        for record in records:
            held = self.sessions.setdefault(record.session_id, [])
            held.insert(bisect.bisect(held, record.seq, key=_seq) if record.seq < self.last_seq else len(held), record)
            self.by_id.setdefault(record.session_id, {})[record.id] = record
            self._group_of(record).add(record.seq)
            if record.role == UNREADABLE:
                self.unreadable.add(record.seq)
                logger.warning(
                    "Stored message number %d cannot be read, and is left out. Restore a backup.", record.seq
                )
        self.lineage.add(records)
        self.version += 1
        self.last_seq = max(self.last_seq, records[-1].seq)
        self._latest = max([*records, self._latest or records[0]], key=_time)
        self._record_bytes += _weight(records)
        if self.index:
            self.index.add(records)

    def discard(self, records: Sequence[Record]) -> None:
        """Take out what this process has just erased, so that the next turn need not find that out."""
        self._remove(
            [record for record in map(readable, records) if self.find(record.session_id, record.seq) == record]
        )

    def _remove(self, records: Sequence[Record]) -> None:
        if not records:
            return
        self.version += 1
        self.removals += 1
        seqs = {record.seq for record in records}
        for record in records:
            del self.by_id[record.session_id][record.id]
            self._group_of(record).discard(record.seq)
        self._by_metadata = {name: group for name, group in self._by_metadata.items() if group[1]}
        for name in {record.session_id for record in records}:
            self.sessions[name] = [record for record in self.sessions[name] if record.seq not in seqs]
            if not self.sessions[name]:
                del self.sessions[name], self.by_id[name]
        if any(record.branch for record in records):
            self.lineage = Lineage()
            self.lineage.add(self.records())
        if self._latest and self._latest.seq in seqs:
            self._latest = max(self.records(), key=_time, default=None)
        self.unreadable -= seqs
        self._record_bytes -= _weight(records)
        self.notebook = None
        if self.index:
            self.index.remove(seqs)

    def _group_of(self, record: Record) -> set[int]:
        metadata = annotations_of(record).metadata or {}
        return self._by_metadata.setdefault(repr(metadata), (metadata, set()))[1]


def _seq(record: Record) -> int:
    return record.seq


def _time(record: Record) -> tuple[float, int]:
    return record.at, record.seq


def _weight(records: Collection[Record]) -> int:
    return sum(record.text.__sizeof__() + len(record.extra) + 700 for record in records)
