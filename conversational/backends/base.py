"""The storage contract. `conversational.testing.BackendContract` checks an implementation against it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from conversational.errors import InvalidInputError, SessionOwnerError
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
    """The optional part of a backend. Without it, each process derives and embeds a scope again.

    A record's vectors are opaque bytes, which also hold hashes of its words. A `space` names one embedder's. A record
    needs to keep only those last written for it, and loses them when it is deleted.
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


def lacking(log: Backend, purpose: str, methods: str) -> InvalidInputError:
    return InvalidInputError(
        f"{type(log).__name__} cannot {purpose}. Give it the optional {methods}, as docs/backends.md describes."
    )
