"""What all of a memory's jobs share: whether the model works, and which sessions need no look."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress

from conversational.backends.store import Store
from conversational.errors import StorageError, describe
from conversational.memory.ledger import digest
from conversational.memory.notes.model import OutageError
from conversational.memory.worker import Worker
from conversational.records import Session

logger = logging.getLogger("conversational")

# After so many failures in a row that name no cause, the model is taken to be down.
_UNEXPLAINED_FAILURES = 12


class Status:
    """A built-in store's ledger keeps the state in which each session was fully noted, for every process."""

    def __init__(self, log: Store, worker: Worker) -> None:
        self._log, self._worker = log, worker
        self._done: dict[str, str] = {}
        self._failures, self._has_warned = 0, False
        self.successes = 0

    def succeeded(self) -> None:
        with self._worker.changed:
            self.successes, self._failures = self.successes + 1, 0
            self._worker.recovered()

    def failed(self, error: Exception) -> None:
        self._failures += 1
        if self._failures >= _UNEXPLAINED_FAILURES:
            raise OutageError(describe(error))
        report_failure(error)

    def unfinished(self, sessions: Iterable[Session]) -> list[Session]:
        unknown = {f"noted:{digest(s.session_id)}": s for s in sessions if s.messages and not self._is_done(s)}
        for scope, _, state in self._log.read_ledger(unknown) if unknown and self._log.is_built_in else ():
            self._done[unknown[scope].session_id] = state
        return [session for session in unknown.values() if not self._is_done(session)]

    def finished(self, sessions: Iterable[Session]) -> None:
        states = {session.session_id: _state(session) for session in sessions if not self._is_done(session)}
        self._done |= states
        with suppress(StorageError):  # The next process looks again.
            if states and self._log.is_built_in:
                self._log.write_ledger({(f"noted:{digest(name)}", "-"): state for name, state in states.items()})

    def warn_of_history(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "There is a long history that has no notes, and only new messages will get them. To note it all, "
                "call memory.take_notes(), or run `conversational notes`, which first shows the number of calls."
            )

    def _is_done(self, session: Session) -> bool:
        return self._done.get(session.session_id) == _state(session)


def report_failure(error: Exception) -> None:
    logger.warning("Notes were not taken, and will be tried again. %s", describe(error))


def _state(session: Session) -> str:
    return f"{session.messages}:{session.last_seq}:{session.edits}:{session.note_writes}"
