"""A log that lasts as long as its object."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from uuid import uuid4

from conversational.backends.mirror import ListedStore
from conversational.backends.store import LedgerChanges, Places, Revision, as_session
from conversational.concurrency import ForkAware
from conversational.records import Pin, Record, Session


@dataclass
class _Log:
    owner: str | None = None
    records: list[Record] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)
    updated_at: float = 0.0
    edits: int = 0
    notes: dict[str, str] = field(default_factory=dict)
    note_writes: int = 0


@dataclass
class _User:
    epoch: str = field(default_factory=lambda: uuid4().hex)
    revision: int = 0
    # Each session with the revision of its last change, in that order.
    sessions: dict[str, int] = field(default_factory=dict)


class InProcessBackend(ListedStore, ForkAware):
    def __init__(self) -> None:
        self._logs: dict[str, _Log] = {}
        self._users: dict[str, _User] = {}
        self._pins: dict[tuple[str | None, str | None], dict[str, str]] = {}
        self._vectors: dict[int, tuple[str, bytes]] = {}
        self._settings: dict[str, str] = {}
        self._ledger: dict[str, dict[str, str]] = {}
        self._seqs = itertools.count(1)
        ListedStore.__init__(self)
        ForkAware.__init__(self)

    def __str__(self) -> str:
        return "in process"

    def _start(self) -> None:
        self._lock = threading.RLock()

    def append(self, session_id: str, user_id: str | None, records: Sequence[Record]) -> list[Record]:
        with self._lock:
            log = self._logs.setdefault(session_id, _Log())
            self.check_owner(log.owner, user_id)
            log.owner = user_id
            self._touch(session_id)
            stored = [record._replace(seq=next(self._seqs)) for record in records if record.id not in log.ids]
            for record in stored:
                log.records.append(record)
                log.ids.add(record.id)
                log.updated_at = max(log.updated_at, record.at)
                self._vectors[record.seq] = ("", b"")
            return stored

    def read(self, session_id: str, after: int = 0) -> list[Record]:
        with self._lock:
            records = self._logs[session_id].records if session_id in self._logs else []
            return records[bisect.bisect_right(records, after, key=lambda record: record.seq) :]

    def delete(self, targets: Mapping[str, Collection[int] | None]) -> int:
        with self._lock:
            return sum(self._delete(name, seqs) for name, seqs in targets.items() if name in self._logs)

    def _delete(self, session_id: str, seqs: Collection[int] | None) -> int:
        log = self._logs[session_id]
        wanted = None if seqs is None else set(seqs)
        gone = [record for record in log.records if wanted is None or record.seq in wanted]
        for record in gone:
            log.ids.remove(record.id)
            del self._vectors[record.seq]
        log.records = [record for record in log.records if record.id in log.ids]
        log.updated_at = max((record.at for record in log.records), default=0.0)
        self._touch(session_id)
        if seqs is None:
            del self._logs[session_id]
            self._pins.pop((session_id, None), None)
            if log.owner is not None:
                user = self._users[log.owner]
                user.epoch = uuid4().hex
                del user.sessions[session_id]
                if not user.sessions:
                    del self._users[log.owner]
        return len(gone)

    def _touch(self, session_id: str) -> None:
        if (owner := self._logs[session_id].owner) is not None:
            user = self._users.get(owner) or self._users.setdefault(owner, _User())
            user.revision += 1
            user.sessions.pop(session_id, None)
            user.sessions[session_id] = user.revision

    def transaction(
        self, user_id: str | None, session_id: str | None, *, durable: bool = True
    ) -> AbstractContextManager[object]:
        return self._lock

    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        with self._lock:
            if (user := self._users.get(user_id)) is None:
                return None, []
            changed = itertools.takewhile(lambda name: user.sessions[name] > after, reversed(user.sessions))
            return Revision(user.epoch, user.revision), [self._summary(name) for name in changed]

    def replace_record(self, record: Record) -> None:
        with self._lock:
            log = self._logs[record.session_id]
            log.records = [record if old.seq == record.seq else old for old in log.records]
            log.edits += 1
            self._vectors[record.seq] = ("", b"")
            self._touch(record.session_id)

    def read_notes(self, session_id: str) -> dict[str, str]:
        with self._lock:
            return dict(self._logs[session_id].notes) if session_id in self._logs else {}

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        with self._lock:
            if log := self._logs.get(session_id):
                log.notes.pop(note_id, None)
                if body is not None:
                    log.notes[note_id] = body
                log.note_writes += 1
                self._touch(session_id)

    @contextmanager
    def holding(self, places: Places) -> Iterator[list[Record]]:
        with self._lock:
            yield self.fetch(places)

    def find(self, session_id: str, ids: Collection[str]) -> list[Record]:
        log = self._logs.get(session_id)
        return super().find(session_id, ids) if log and not log.ids.isdisjoint(ids) else []

    def _lists(self, session_ids: Collection[str]) -> Mapping[str, Sequence[Record]]:
        """A list is only ever added to, or replaced."""
        with self._lock:
            return {name: self._logs[name].records for name in session_ids if name in self._logs}

    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        with self._lock:
            return [(scope, key, value) for scope in scopes for key, value in self._ledger.get(scope, {}).items()]

    def write_ledger(self, changes: LedgerChanges) -> None:
        with self._lock:
            for (scope, key), value in changes.items():
                if value is None:
                    self._ledger.get(scope, {}).pop(key, None)
                else:
                    self._ledger.setdefault(scope, {})[key] = value

    def delete_pins(self, user_id: str) -> None:
        with self._lock:
            self._pins.pop((None, user_id), None)

    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        with self._lock:
            names: Collection[str] = self._logs if user_id is None else self._users.get(user_id, _User("")).sessions
            if session_id is not None:
                names = [session_id] if session_id in names else []
            return [self._summary(name) for name in names]

    def _summary(self, session_id: str) -> Session:
        log = self._logs[session_id]
        last_seq = log.records[-1].seq if log.records else 0
        return as_session(session_id, log.owner, len(log.records), log.updated_at, last_seq, log.edits, log.note_writes)

    def pins(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Pin]:
        with self._lock:
            scopes = list(self._pins) if session_id is user_id is None else [(session_id, None), (None, user_id)]
            return [Pin(key, text, *scope) for scope in scopes for key, text in self._pins.get(scope, {}).items()]

    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        with self._lock:
            pins = self._pins.setdefault((session_id, user_id), {})
            if text is None:
                pins.pop(key, None)
            else:
                pins[key] = text

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        with self._lock:
            return {seq: kept[1] for seq in seqs if (kept := self._vectors.get(seq)) and kept[0] == space}

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        with self._lock:
            self._vectors.update({seq: (space, data) for seq, data in vectors.items() if seq in self._vectors})

    def setting(self, key: str, default: str | None = None) -> str | None:
        return self._settings.get(key) if default is None else self._settings.setdefault(key, default)

    def set_setting(self, key: str, value: str) -> None:
        self._settings[key] = value
