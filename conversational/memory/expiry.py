"""Erase what has passed `max_age`. Every read also leaves it out, so nothing depends on when this runs."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence

from conversational.backends.store import Store
from conversational.errors import with_frames
from conversational.memory.erasure import EXPIRY_BATCH, Eraser, LetGo
from conversational.memory.policy import Policy
from conversational.memory.worker import Worker
from conversational.records import Record

logger = logging.getLogger("conversational")

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 60.0


class Expiry:
    """It sweeps from when it is made. `let_go` is the memory's method, which the thread does not keep alive."""

    def __init__(self, log: Store, policy: Policy, let_go: LetGo) -> None:
        self._log, self._policy, self._let_go = log, policy, weakref.WeakMethod(let_go)
        self._needs_scrub = self._has_warned = False
        self.worker = Worker("expiry", self._step, self._report)
        self.worker.wake()

    def erase(self, session_id: str | None = None) -> None:
        """Now, of one session or of all. Its traces leave the journal in the background."""
        while self._erase_a_batch(session_id):
            pass
        if self._needs_scrub:
            self.worker.wake()

    def stored(self, records: Sequence[Record]) -> None:
        """They may be old already. And in a forked child, the thread has yet to start."""
        if not self.worker.is_running or len(self._policy.unexpired(records)) < len(records):
            self.worker.wake()

    def _erase_a_batch(self, session_id: str | None) -> bool:
        """Whether there may be more."""
        let_go = self._let_go()
        found = Eraser(self._log, let_go).expire(self._policy.oldest(), session_id) if let_go else 0
        self._needs_scrub = self._needs_scrub or found > 0
        return found == EXPIRY_BATCH

    def _step(self) -> float | None:
        if self._erase_a_batch(None):
            return 0
        if self._needs_scrub:
            self._needs_scrub = False
            self._log.scrub()
        self._has_warned = False
        pause = min(max((self._policy.max_age or 0) / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return pause if self._let_go() else None

    def _report(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Expired messages are hidden, but could not be erased yet. %s", with_frames(error))
