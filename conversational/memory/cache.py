"""This process's copy of the sessions that it is serving, checked against the log before every use."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from conversational.backends.base import Backend
from conversational.concurrency import ForkAware
from conversational.messages import annotations_of
from conversational.recall.branches import Lineage
from conversational.records import Record, Session

ScopeKey = tuple[str | None, str | None]


class ScopeIndex(Protocol):
    """What is derived from a scope's records in order to search them."""

    @property
    def nbytes(self) -> int: ...

    def add(self, records: Sequence[Record]) -> None: ...

    def remove(self, seqs: Collection[int]) -> None: ...

    def catch_up(self) -> None: ...


class Scope:
    """The records of one session, or of all of one user's. `owner` is that user, or else that session."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        # Reading history needs no index, so it is attached by the first search.
        self.index: ScopeIndex | None = None
        self._latest: Record | None = None
        self.lock = threading.RLock()
        self.sessions: dict[str, list[Record]] = {}
        self.lineage = Lineage()
        self._record_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._record_bytes + 2000 + (self.index.nbytes if self.index else 0)

    @property
    def latest_offset(self) -> int:
        """The offset from UTC of the latest message, which is taken for the present one's."""
        return annotations_of(self._latest).offset if self._latest else 0

    def attach(self, index: ScopeIndex) -> None:
        index.add(sorted(record for records in self.sessions.values() for record in records))
        self.index = index

    def refresh(self, backend: Backend, summaries: Sequence[Session]) -> None:
        """Seqs only rise and are never used again, so a count and the last seq tell exactly what has changed."""
        current = {summary.session_id for summary in summaries}
        gone = [record for name, records in self.sessions.items() if name not in current for record in records]
        new: list[Record] = []
        for summary in summaries:
            held = self.sessions.get(summary.session_id, [])
            last = held[-1].seq if held else 0
            if (len(held), last) == (summary.messages, summary.last_seq):
                continue
            added = backend.read(summary.session_id, last)
            if held and len(held) + sum(record.seq <= summary.last_seq for record in added) != summary.messages:
                everything = backend.read(summary.session_id)
                alive = {record.seq for record in everything}
                gone += [record for record in held if record.seq not in alive]
                added = [record for record in everything if record.seq > last]
            new += added
        if gone:
            self.remove(gone)
        if new:
            self.add(sorted(new))

    def add(self, records: Sequence[Record]) -> None:
        for record in records:
            self.sessions.setdefault(record.session_id, []).append(record)
        self.lineage.add(records)
        self._record_bytes += _weight(records)
        self._latest = max([*records, self._latest or records[0]], key=_time)
        if self.index:
            self.index.add(records)

    def remove(self, records: Collection[Record]) -> None:
        seqs = {record.seq for record in records}
        for name in {record.session_id for record in records}:
            self.sessions[name] = [record for record in self.sessions[name] if record.seq not in seqs]
            if not self.sessions[name]:
                del self.sessions[name]
        self.lineage = Lineage()
        for kept in self.sessions.values():
            self.lineage.add(kept)
        self._record_bytes -= _weight(records)
        if self._latest and self._latest.seq in seqs:
            self._latest = max((record for kept in self.sessions.values() for record in kept), key=_time, default=None)
        if self.index:
            self.index.remove(seqs)


def _time(record: Record) -> tuple[float, int]:
    return record.at, record.seq


def _weight(records: Collection[Record]) -> int:
    return sum(record.text.__sizeof__() + len(record.extra) + 560 for record in records)


class ScopeCache(ForkAware):
    """Drops the scopes used longest ago once they exceed `max_bytes`. The latest one always stays."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._scopes: OrderedDict[ScopeKey, tuple[Scope, int]] = OrderedDict()
        self.nbytes = 0

    @contextmanager
    def use(self, key: ScopeKey) -> Iterator[Scope]:
        """Only this scope is locked, so loading a large one delays no other."""
        with self._lock:
            if key not in self._scopes:
                self._scopes[key] = (Scope(key[1] or key[0] or ""), 0)
            self._scopes.move_to_end(key)
            scope = self._scopes[key][0]
        with scope.lock:
            try:
                yield scope
            except BaseException as error:
                if not isinstance(error, Exception):  # An interrupt may have left it half updated.
                    self.evict([key])
                raise
            finally:
                self._account(key, scope)

    @contextmanager
    def again(self, scope: Scope) -> Iterator[None]:
        """Lock a scope that `use` gave a moment ago, even if it has been dropped since."""
        with scope.lock:
            yield
        for key in ((scope.owner, None), (None, scope.owner)):
            self._account(key, scope)

    @contextmanager
    def if_idle(self, key: ScopeKey) -> Iterator[Scope | None]:
        """The scope, only if it is cached and nobody is using it."""
        scope = self._scopes.get(key, (None, 0))[0]
        if scope is None or not scope.lock.acquire(blocking=False):
            yield None
            return
        try:
            yield scope
        finally:
            self._account(key, scope)
            scope.lock.release()

    def _account(self, key: ScopeKey, scope: Scope) -> None:
        size = scope.nbytes
        with self._lock:
            if key in self._scopes and self._scopes[key][0] is scope:
                self.nbytes += size - self._scopes[key][1]
                self._scopes[key] = (scope, size)
            while self.nbytes > self._max_bytes and len(self._scopes) > 1:
                self.nbytes -= self._scopes.popitem(last=False)[1][1]

    def evict(self, keys: Collection[ScopeKey] | None = None) -> None:
        with self._lock:
            for key in list(self._scopes) if keys is None else keys:
                self.nbytes -= self._scopes.pop(key, (None, 0))[1]
