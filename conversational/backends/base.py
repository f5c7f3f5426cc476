"""The storage contract. `conversational.testing.BackendContract` checks an implementation against it."""

from __future__ import annotations

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from conversational.errors import InvalidInputError, SessionOwnerError, StorageError
from conversational.records import Pin, Record, Session


class Backend(ABC):
    """Six methods that give a database the recent window, pins and hybrid recall.

    Every method may be called from several threads at once. Ids match exactly. A method that has returned has made
    its change durable; one that raises has changed nothing.
    """

    @abstractmethod
    def append(self, session_id: str, user_id: str | None, records: Sequence[Record]) -> list[Record]:
        """Store records atomically and in order, and return those stored, each with its new `seq`.

        Create the session if it is new, even for no records. Call `check_owner` with its owner, then make `user_id`
        the owner. Skip a record whose `id` the session has; the ids within one call differ. A `seq` is above 0 and is
        never used twice in the whole backend, even after a deletion. Within a session, a later commit has a higher one.
        """

    @abstractmethod
    def read(self, session_id: str, after: int = 0) -> list[Record]:
        """Return the session's records with a `seq` above `after`, lowest first."""

    @abstractmethod
    def delete(self, targets: Mapping[str, Collection[int] | None]) -> int:
        """Delete the given `seq`s of each session, and return how many records went.

        `None` deletes the session itself: its records, its pins and its owner. Ignore what does not exist.
        """

    @abstractmethod
    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        """Summarise the sessions that match every given filter, empty ones too, in any order.

        This runs on every turn, to see whether a cached session has changed, so make it cheap.
        """

    @abstractmethod
    def pins(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Pin]:
        """Return the session's pins together with the user's, in any order. With neither given, return all pins."""

    @abstractmethod
    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        """Set or replace a pin of a session that exists, or of a user (exactly one is given). `None` deletes it."""

    def replace_record(self, record: Record) -> None:
        """Optional, for `edit`: put this in the place of the session's record of the same `seq`.

        In the same transaction, drop that record's vectors, and add 1 to the session's `edits`.
        """
        raise lacking(self, "edit", "replace_record")

    def read_notes(self, session_id: str) -> dict[str, str]:
        """Optional, for notes: return the bodies that `write_note` has kept for the session, by their ids."""
        raise lacking(self, "keep notes", "read_notes and write_note")

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        """Optional, for notes: set or replace an opaque body, which goes with its session. `None` deletes it.

        In the same transaction, add 1 to the session's `note_writes`. Ignore a session that does not exist.
        """
        raise lacking(self, "keep notes", "read_notes and write_note")

    def scrub(self) -> None:  # noqa: B027
        """Optional: remove what deleted text has left behind, such as journals. Called after an explicit erasure."""

    def close(self) -> None:  # noqa: B027
        """Optional: release connections."""

    @staticmethod
    def check_owner(owner: str | None, user_id: str | None) -> None:
        """Raise `SessionOwnerError` unless a session with this owner may be used by `user_id`."""
        if owner is not None and owner != user_id:
            problem = "no user_id was given" if user_id is None else "another user_id was given"
            raise SessionOwnerError(
                f"This session belongs to a user, and {problem}. Pass its owner's user_id on every turn, "
                "in the input or the config, or use a new session_id."
            )


class VectorStorage(ABC):
    """The optional part of a backend. Without it, vectors are recomputed in each process.

    A `space` names one embedder's vectors. A record needs to keep only the vectors last written for it, and loses
    them when it is deleted.
    """

    @abstractmethod
    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        """Return the vectors that these records, at most 500, have in `space`."""

    @abstractmethod
    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        """Keep vectors by `seq`. Ignore any whose record has been deleted."""

    @abstractmethod
    def setting(self, key: str, default: str | None = None) -> str | None:
        """Return a setting. If it has no value and `default` is given, store that first, atomically."""

    @abstractmethod
    def set_setting(self, key: str, value: str) -> None:
        """Set or replace a setting."""


class Revision(NamedTuple):
    """A state of one user's sessions. `epoch` changes when one is deleted, and `number` rises with any other change."""

    epoch: str
    number: int


# For each scope and key of the ledger, its new value. None deletes it.
LedgerChanges = Mapping[tuple[str, str], str | None]

# On a user's own backend, the ledger is kept as the pins of users whose ids start so.
LEDGER_USER = "conversational-ledger/"


class BuiltInBackend(Backend, VectorStorage):
    """What the library's own backends do besides. The functions below stand in for it on any other."""

    @abstractmethod
    def transaction(self, user_id: str | None, session_id: str | None) -> AbstractContextManager[object]:
        """Make this thread's calls one transaction, during which nobody else changes this user's or session's data."""

    @abstractmethod
    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        """The user's revision, if they have sessions, and those that have changed since revision number `after`."""

    @abstractmethod
    def delete_pins(self, user_id: str) -> None: ...

    @abstractmethod
    def holding(self, records: Sequence[Record]) -> AbstractContextManager[list[Record]]:
        """Give the records that are left, as they are now. None changes until the block has written its vectors."""

    @abstractmethod
    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        """The scope, key and value of each entry of these scopes. `memory/ledger.py` says what they mean."""

    @abstractmethod
    def write_ledger(self, changes: LedgerChanges) -> None:
        """By itself this need not be durable: it is, once the turn or the erasure that follows it is."""


def atomic(log: Backend, user_id: str | None, session_id: str | None) -> AbstractContextManager[object]:
    """Every change goes through this. On a backend with no transactions, it keeps out this process's other threads."""
    if isinstance(log, BuiltInBackend):
        return log.transaction(user_id, session_id)
    locks = _locks(os.getpid())
    return locks[hash(user_id or session_id) % len(locks)]


@functools.cache
def _locks(pid: int) -> list[threading.RLock]:
    return [threading.RLock() for _ in range(64)]


def changes_of(log: Backend, user_id: str, since: Revision | None) -> tuple[list[Session], bool, Revision | None]:
    """The user's sessions that may have changed, whether those are all that they have, and the revision now."""
    if not isinstance(log, BuiltInBackend):
        return log.sessions(user_id=user_id), True, None
    if since:
        revision, changed = log.changes(user_id, since.number)
        if revision and revision.epoch == since.epoch:
            return changed, False, revision
    revision, everything = log.changes(user_id, -1)
    return everything, True, revision


def delete_pins_of(log: Backend, user_id: str) -> None:
    if isinstance(log, BuiltInBackend):
        log.delete_pins(user_id)
    else:
        for pin in log.pins(user_id=user_id):
            log.set_pin(pin.key, None, user_id=user_id)


@contextmanager
def holding(log: Backend, records: Sequence[Record]) -> Iterator[list[Record]]:
    """`BuiltInBackend.holding`. Another backend has no lock to hold, and only its edited sessions are read again."""
    if isinstance(log, BuiltInBackend):
        with log.holding(records) as current:
            yield current
        return
    by_seq = {record.seq: record for record in records}
    for name in {record.session_id for record in records}:
        if any(summary.edits for summary in log.sessions(session_id=name)):
            by_seq.update((now.seq, now) for now in log.read(name, min(by_seq) - 1) if now.seq in by_seq)
    yield list(by_seq.values())


def read_ledger(log: Backend, scopes: Collection[str]) -> list[tuple[str, str, str]]:
    if isinstance(log, BuiltInBackend):
        return log.read_ledger(scopes)
    return [(scope, pin.key, pin.text) for scope in scopes for pin in log.pins(user_id=LEDGER_USER + scope)]


def write_ledger(log: Backend, changes: LedgerChanges) -> None:
    if not isinstance(log, BuiltInBackend):
        for (scope, key), value in changes.items():
            log.set_pin(key, value, user_id=LEDGER_USER + scope)
    elif changes:
        log.write_ledger(changes)


def lacking(log: Backend, purpose: str, methods: str) -> InvalidInputError:
    return InvalidInputError(
        f"{type(log).__name__} cannot {purpose}. Give it the optional {methods}, as docs/backends.md describes."
    )


def as_session(session_id: str, user_id: str | None, messages: int, at: float, *counters: int) -> Session:
    """From a row of a `sessions` table."""
    return Session(session_id, user_id, messages, datetime.fromtimestamp(at, UTC), *counters)


def as_changes(rows: Sequence[Sequence[Any]]) -> tuple[Revision | None, list[Session]]:
    """From rows of a user's epoch and revision, each joined with a changed session or with nulls."""
    sessions = [as_session(*row[2:9]) for row in rows if row[2] is not None]
    return Revision(*rows[0][:2]) if rows else None, sessions


def check_format(found: int, migrations: Sequence[object], where: str) -> None:
    if found > len(migrations):
        raise StorageError(
            f"{where} is in format {found}, and this release reads up to format {len(migrations)}. "
            "Upgrade conversational. Nothing was changed."
        )


def nothing_at(where: str) -> StorageError:
    return StorageError(f"There is no memory at {where}. Name one with --memory.")
