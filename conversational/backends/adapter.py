"""A user's own `Backend` as a `Store`."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager

from conversational.backends.base import Backend, VectorStorage
from conversational.backends.mirror import ListedStore, Mirror
from conversational.backends.store import LedgerChanges, Revision
from conversational.concurrency import ForkAware
from conversational.records import Pin, Record, Session

# The ledger is kept as the pins of users whose ids start so.
LEDGER_USER = "conversational-ledger/"


class Adapter(ListedStore, ForkAware):
    """It reads sessions whole, through a mirror. Its transactions keep out only this process's other threads."""

    is_built_in = False

    def __init__(self, backend: Backend, mirror: Mirror) -> None:
        self._backend, self._mirror = backend, mirror
        self._vectors = backend if isinstance(backend, VectorStorage) else None
        self.keeps_vectors = self._vectors is not None
        self.keeps_notes = type(backend).write_note is not Backend.write_note
        ListedStore.__init__(self)
        ForkAware.__init__(self)

    def __str__(self) -> str:
        return type(self._backend).__name__

    def _start(self) -> None:
        self._locks = [threading.RLock() for _ in range(64)]

    def append(self, session_id: str, user_id: str | None, records: Sequence[Record]) -> list[Record]:
        return self._backend.append(session_id, user_id, records)

    def read(self, session_id: str, after: int = 0) -> list[Record]:
        return self._backend.read(session_id, after)

    def delete(self, targets: Mapping[str, Collection[int] | None]) -> int:
        return self._backend.delete(targets)

    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        return self._backend.sessions(session_id=session_id, user_id=user_id)

    def pins(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Pin]:
        pins = self._backend.pins(session_id=session_id, user_id=user_id)
        return [pin for pin in pins if not (pin.user_id or "").startswith(LEDGER_USER)]

    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        self._backend.set_pin(key, text, session_id=session_id, user_id=user_id)

    def replace_record(self, record: Record) -> None:
        self._backend.replace_record(record)

    def read_notes(self, session_id: str) -> dict[str, str]:
        return self._backend.read_notes(session_id)

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        self._backend.write_note(session_id, note_id, body)

    def scrub(self) -> None:
        self._backend.scrub()

    def close(self) -> None:
        self._backend.close()

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        return self._vectors.read_vectors(space, seqs) if self._vectors is not None else {}

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        if self._vectors is not None:
            self._vectors.write_vectors(space, vectors)

    def setting(self, key: str, default: str | None = None) -> str | None:
        return self._vectors.setting(key, default) if self._vectors is not None else None

    def set_setting(self, key: str, value: str) -> None:
        if self._vectors is not None:
            self._vectors.set_setting(key, value)

    def transaction(
        self, user_id: str | None, session_id: str | None, *, durable: bool = True
    ) -> AbstractContextManager[object]:
        return self._locks[hash(user_id or session_id) % len(self._locks)]

    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        return None, self.sessions(user_id=user_id)

    def delete_pins(self, user_id: str) -> None:
        for pin in self.pins(user_id=user_id):
            self.set_pin(pin.key, None, user_id=user_id)

    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        pins = {scope: self._backend.pins(user_id=LEDGER_USER + scope) for scope in scopes}
        return [(scope, pin.key, pin.text) for scope in scopes for pin in pins[scope]]

    def write_ledger(self, changes: LedgerChanges) -> None:
        for (scope, key), value in changes.items():
            self.set_pin(key, value, user_id=LEDGER_USER + scope)

    def _lists(self, session_ids: Collection[str]) -> Mapping[str, Sequence[Record]]:
        """Several sessions are nearly always one user's, and then one call summarises them all."""
        summaries: dict[str, Session] = {}
        for name in session_ids:
            if name not in summaries and (summary := self.summary(name)):
                others = self.sessions(user_id=summary.user_id) if summary.user_id and len(session_ids) > 2 else []
                summaries |= {other.session_id: other for other in [summary, *others]}
        return {name: self._mirror.records(summaries[name]) for name in session_ids if name in summaries}
