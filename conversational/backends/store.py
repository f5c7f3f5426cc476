"""What a memory asks of its storage. The built-in backends do all of it, and `Adapter` does it for any other."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from conversational.backends.base import Backend, VectorStorage
from conversational.errors import StorageError
from conversational.records import Record, Session

# For each session, some of its `seq`s.
Places = Mapping[str, Collection[int]]
# For each scope and key of the ledger, its new value. None deletes it.
LedgerChanges = Mapping[tuple[str, str], str | None]


class Revision(NamedTuple):
    """A state of one user's sessions. `epoch` changes when one is deleted, and `number` rises with any other change."""

    epoch: str
    number: int


class Store(Backend, VectorStorage):
    """A backend with transactions, a ledger, and reads whose cost follows their result."""

    # False if what `write_vectors` is given is not kept, as in a read-only file.
    keeps_vectors = True
    keeps_notes = True
    # False for a user's own backend, which is given no ledger until a thread is known to need one.
    is_built_in = True

    @abstractmethod
    def transaction(
        self, user_id: str | None, session_id: str | None, *, durable: bool = True
    ) -> AbstractContextManager[object]:
        """Make this thread's calls one transaction, during which nobody else changes this user's or session's data.

        One that need not be `durable` outlasts its process, but perhaps not a power cut before the next that must be.
        """

    @abstractmethod
    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        """The user's revision, if it is known, and the sessions that have changed since revision number `after`."""

    @abstractmethod
    def ends(self, session_id: str, count: int, *, latest: bool) -> list[Record]:
        """The session's last or first records, in order."""

    @abstractmethod
    def fetch(self, places: Places) -> list[Record]:
        """Those of these records that exist, in any order."""

    @abstractmethod
    def find(self, session_id: str, ids: Collection[str]) -> list[Record]:
        """The session's records that have these ids, in any order."""

    @abstractmethod
    def newest(self, session_id: str | None, user_id: str | None, below: tuple[float, int], count: int) -> list[Record]:
        """Of a session, or else of a user, the records next below a time and a `seq`, highest first."""

    @abstractmethod
    def older(self, before: float, count: int, session_id: str | None = None) -> list[Record]:
        """At most `count` of the records from before a time, of one session or of all, in any order."""

    @abstractmethod
    def derived(self, after: Mapping[str, int], count: int, space: str) -> Sequence[tuple[int, str, bytes | None]]:
        """For each session, its next records after a `seq`, in order: the `seq`, the session, and `read_vectors`'s."""

    @abstractmethod
    def holding(self, places: Places) -> AbstractContextManager[list[Record]]:
        """`fetch`, for a block during which none of them changes, so that it can write their vectors."""

    @abstractmethod
    def delete_pins(self, user_id: str) -> None: ...

    @abstractmethod
    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        """The scope, key and value of each entry of these scopes. `memory/ledger.py` says what they mean."""

    @abstractmethod
    def write_ledger(self, changes: LedgerChanges) -> None:
        """By itself this need not be durable: it is, once the turn or the erasure that follows it is."""

    def summary(self, session_id: str) -> Session | None:
        return next(iter(self.sessions(session_id=session_id)), None)

    def owner_of(self, session_id: str) -> str | None:
        summary = self.summary(session_id)
        return summary.user_id if summary else None

    def changes_since(self, user_id: str, since: Revision | None) -> tuple[list[Session], bool, Revision | None]:
        """The user's sessions that may have changed, whether those are all that they have, and the revision now."""
        if since:
            revision, changed = self.changes(user_id, since.number)
            if revision and revision.epoch == since.epoch:
                return changed, False, revision
        revision, everything = self.changes(user_id, -1)
        return everything, True, revision


def places_of(records: Collection[Record]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for record in records:
        places.setdefault(record.session_id, []).append(record.seq)
    return places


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
