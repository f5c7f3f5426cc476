"""This process's copy of the sessions that it is serving, checked against the log before every use."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from conversational.backends.base import Backend, atomic
from conversational.concurrency import ForkAware
from conversational.errors import StorageError
from conversational.memory.scope import Scope, ScopeKey

# A scope that is larger than the whole cache would be loaded again after every other one's turn. So the latest few
# such are held on top of the limit, while they are in use.
_OVERSIZE_SCOPES = 2
_OVERSIZE_SECONDS = 600.0


@dataclass
class _Entry:
    scope: Scope
    nbytes: int = 0
    used_at: float = 0.0


class ScopeCache(ForkAware):
    """Drops the scopes used longest ago once they exceed `max_bytes`. The latest one always stays."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[ScopeKey, _Entry] = OrderedDict()
        self._oversize: OrderedDict[ScopeKey, _Entry] = OrderedDict()
        self.nbytes = 0

    @contextmanager
    def open(self, log: Backend, key: ScopeKey) -> Iterator[Scope]:
        """The scope, up to date. Only it is locked, so loading a large one delays no other."""
        with self._lock:
            held = self._oversize if key in self._oversize else self._entries
            entry = held.get(key) or held.setdefault(key, _Entry(Scope(key)))
            held.move_to_end(key)
            entry.used_at = time.monotonic()
        with self.locked(entry.scope):
            entry.scope.refresh(log)
            yield entry.scope

    def open_session(self, log: Backend, session_id: str, user_id: str | None) -> AbstractContextManager[Scope]:
        """A scope that has this session: the one that a turn's recall has loaded, if it is still here."""
        widest = ScopeKey.widest(session_id, user_id)
        scope = self.cached(widest)
        return self.open(log, widest if scope and session_id in scope.summaries else ScopeKey(session_id, None))

    @contextmanager
    def open_for_turn(self, log: Backend, key: ScopeKey, session_id: str, user_id: str | None) -> Iterator[Scope]:
        """`open`, once the session is known to be this user's. One that is nobody's yet becomes theirs."""
        with self.open(log, key) as scope:
            summary = scope.summaries.get(session_id)
            owner = summary.user_id if summary else None
            Backend.check_owner(owner, user_id)
            if owner == user_id:
                yield scope
                return
        try:
            with atomic(log, user_id, session_id):
                log.append(session_id, user_id, [])
        except StorageError:  # Storage that cannot be written can still be read by those who may.
            Backend.check_owner(owner_of(log, session_id), user_id)
        with self.open(log, key) as scope:
            yield scope

    @contextmanager
    def locked(self, scope: Scope) -> Iterator[None]:
        """Lock a scope that `open` has given, even if it has been dropped since."""
        with scope.lock:
            try:
                yield
            except BaseException as error:
                if not isinstance(error, Exception):  # An interrupt may have left it half updated.
                    self.evict(scope.key)
                raise
            finally:
                self._account(scope)

    def cached(self, key: ScopeKey) -> Scope | None:
        entry = self._entries.get(key) or self._oversize.get(key)
        return entry.scope if entry else None

    def evict(self, key: ScopeKey) -> None:
        with self._lock:
            self._oversize.pop(key, None)
            if entry := self._entries.pop(key, None):
                self.nbytes -= entry.nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._oversize.clear()
            self.nbytes = 0

    def _account(self, scope: Scope) -> None:
        size = scope.nbytes
        with self._lock:
            if (entry := self._entries.get(scope.key)) and entry.scope is scope:
                self.nbytes += size - entry.nbytes
                entry.nbytes = size
                if size > self._max_bytes > 0:
                    self._oversize[scope.key] = self._entries.pop(scope.key)
                    self.nbytes -= size
            while self.nbytes > self._max_bytes and len(self._entries) > 1:
                self.nbytes -= self._entries.popitem(last=False)[1].nbytes
            for key, entry in list(self._oversize.items()):
                is_idle = time.monotonic() - entry.used_at > _OVERSIZE_SECONDS
                if is_idle or len(self._oversize) > _OVERSIZE_SCOPES:
                    del self._oversize[key]


def owner_of(log: Backend, session_id: str) -> str | None:
    return next((summary.user_id for summary in log.sessions(session_id=session_id)), None)
