"""The scopes that this process is serving."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from conversational.concurrency import ForkAware
from conversational.errors import ConversationalError
from conversational.memory.keys import ScopeKey
from conversational.memory.scope import Scope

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

    def __init__(self, max_bytes: int, new_scope: Callable[[ScopeKey], Scope]) -> None:
        self._max_bytes, self._new_scope = max_bytes, new_scope
        super().__init__()

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[ScopeKey, _Entry] = OrderedDict()
        self._oversize: OrderedDict[ScopeKey, _Entry] = OrderedDict()
        self.nbytes = 0

    @contextmanager
    def open(self, key: ScopeKey) -> Iterator[Scope]:
        """The scope, which may be new. Only it is locked, so loading a large one delays no other."""
        with self._lock:
            held = self._oversize if key in self._oversize else self._entries
            entry = held.get(key) or held.setdefault(key, _Entry(self._new_scope(key)))
            held.move_to_end(key)
            entry.used_at = time.monotonic()
        with entry.scope.lock, self._changing(entry.scope):
            yield entry.scope

    @contextmanager
    def cached(self, key: ScopeKey, *, wait: bool = True) -> Iterator[Scope | None]:
        """The scope, locked, if it is here; and unless it is to `wait`, if nobody else has it."""
        entry = self._entries.get(key) or self._oversize.get(key)
        if not entry or not entry.scope.lock.acquire(blocking=wait):
            yield None
            return
        try:
            with self._changing(entry.scope):
                yield entry.scope
        finally:
            entry.scope.lock.release()

    @contextmanager
    def _changing(self, scope: Scope) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, ConversationalError):  # An interrupt may have left it half updated.
                self.evict(scope.key)
            raise
        finally:
            self._account(scope)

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
