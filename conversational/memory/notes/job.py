"""One scope's outstanding work: which batch comes next, and what becomes of one that fails."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field

from conversational.display import counted
from conversational.errors import RateLimitedError, StorageError, describe
from conversational.memory.notes.batches import Batch
from conversational.memory.notes.model import OutageError, RefusedError, TooLongError
from conversational.memory.notes.noting import Noter
from conversational.memory.notes.rows import Noted
from conversational.memory.notes.status import Status
from conversational.records import Session

logger = logging.getLogger("conversational")

# How many calls may go, unasked, to a returning user's messages from before this memory was opened.
CALLS_FOR_A_RETURNING_USER = 5

_FACTS_A_LINKING = 30
_ATTEMPTS, _ATTEMPTS_IN_OUTAGES = 2, 3
_BUSY_SECONDS, _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.2, 15.0, 600.0
# Another worker's facts are left to it for so long.
_OTHERS_SECONDS = 60.0
_FAILS_ALONE = "It fails on them and not on others."


@dataclass
class Wishes:
    """What callers have asked for. They add to it under the worker's lock."""

    sessions: set[str] = field(default_factory=set)
    # For each session, the `seq` from which its messages came through this memory.
    since: dict[str, int] = field(default_factory=dict)
    # The messages that an erasure has left without notes.
    owed: set[int] = field(default_factory=set)
    # The sessions whose last turns are due though their sitting may go on; and those whose old messages all are.
    to_the_end: set[str] = field(default_factory=set)
    unlimited: set[str] = field(default_factory=set)
    with_set_aside: bool = False


@dataclass
class _Trouble:
    """How a batch has failed: in this round, and in outages. `successes` is the model's count when it first did."""

    successes: int
    failures: int = 0
    outages: int = 0


class Job:
    """One thread calls `step` at a time."""

    def __init__(self, noter: Noter, status: Status) -> None:
        self._noter, self._status = noter, status
        self._plan: deque[Batch] = deque()
        self._has_looked_back = False
        self._allowed: set[int] = set()
        # The ids of the rows that it has written, and how many facts they have, until those are linked.
        self._unlinked: dict[str, int] = {}
        # By a batch's first `seq`.
        self._troubles: dict[int, _Trouble] = {}
        self._facts_at_once, self._linking_failures = _FACTS_A_LINKING, 0
        self._rounds = 0
        self._aside: set[int] = set()
        # The extents of the batches that had to be split, so that a new plan does not pay to learn that again.
        self._too_long: set[tuple[int, int, int]] = set()
        # The sessions that had no batch left at the last look.
        self._noted: list[Session] = []
        # The batches that are not due yet, and when to look again. None means that nothing is left.
        self.waiting: list[Batch] = []
        self.due_at: float | None = 0.0
        self.has_failed = False

    def try_again(self) -> None:
        self._begin_a_round()
        self._plan.clear()
        self._aside.clear()
        self.has_failed, self._rounds = False, 0

    def step(self, wishes: Wishes) -> bool:
        """Make at most one call. False means that nothing is due."""
        if sum(self._unlinked.values()) >= _FACTS_A_LINKING and self._link(wishes):
            return True
        self._plan = self._plan or deque(self._due(wishes))
        if self._plan:
            self._attempt(self._plan.popleft(), wishes)
            return True
        if self._link(wishes):
            return True
        self._status.finished(session for session in self._noted if self._noter.is_settled(session))
        self.due_at = min((batch.due_at for batch in self.waiting), default=None)
        # The model may be at fault, and not these batches, so they are tried again later.
        if self._linking_failures or any(trouble.failures for trouble in self._troubles.values()):
            rest = min(_FIRST_REST_SECONDS * 2 ** min(self._rounds, 9), _LONGEST_REST_SECONDS)
            self.due_at, self.has_failed, self._rounds = time.time() + rest, True, self._rounds + 1
            self._begin_a_round()
        return False

    def _begin_a_round(self) -> None:
        self._linking_failures = 0
        for trouble in self._troubles.values():
            trouble.failures = 0

    def _trouble_of(self, batch: Batch) -> _Trouble:
        return self._troubles.get(batch.first) or _Trouble(self._status.successes)

    def _due(self, wishes: Wishes) -> list[Batch]:
        sessions = self._noter.sessions()
        latest = max((session.updated_at.timestamp() for session in sessions), default=0)
        looks_back = bool(wishes.since) and not self._has_looked_back
        self._has_looked_back |= looks_back
        wanted = self._status.unfinished(s for s in sessions if looks_back or s.session_id in wishes.sessions)
        plans = {s: self._noter.plan(s, latest, with_set_aside=wishes.with_set_aside) for s in wanted}
        self._noted = [session for session, plan in plans.items() if not plan]
        batches = [
            batch
            for plan in plans.values()
            for batch in plan
            if not self._aside.issuperset(r.seq for r in batch.records)
        ]
        batches.sort(key=lambda batch: (self._trouble_of(batch).outages, batch.records[0].at, batch.first))
        old = [batch for batch in batches if not self._is_asked_for(batch, wishes)]
        if looks_back and len(old) <= CALLS_FOR_A_RETURNING_USER:
            self._allowed.update(record.seq for batch in old for record in batch.records)
            wishes.sessions.update(batch.session_id for batch in old)
        elif looks_back:
            self._status.warn_of_history()
        due, self.waiting = [], []
        for batch in (batch for batch in batches if self._is_asked_for(batch, wishes)):
            if batch.due_at > time.time() and batch.session_id not in wishes.to_the_end:
                self.waiting.append(batch)
            elif self._trouble_of(batch).failures < _ATTEMPTS:
                due.append(batch)
            elif self._status.successes > self._trouble_of(batch).successes:  # So the model works on others.
                self._set_aside(batch, _FAILS_ALONE)
        return due

    def _is_asked_for(self, batch: Batch, wishes: Wishes) -> bool:
        if (
            batch.records[-1].seq >= wishes.since.get(batch.session_id, math.inf)
            or batch.session_id in wishes.unlimited
        ):
            return True
        return any(record.seq in wishes.owed or record.seq in self._allowed for record in batch.records)

    def _attempt(self, batch: Batch, wishes: Wishes) -> None:
        if batch.extent in self._too_long and self._split(batch):
            return
        try:
            noted = self._noter.note(batch, with_set_aside=wishes.with_set_aside)
        except (RateLimitedError, StorageError):  # The worker holds back every user.
            self._plan.appendleft(batch)
            raise
        except OutageError:  # So does it for this; but a server can also break on one request.
            trouble = self._troubles[batch.first] = self._trouble_of(batch)
            trouble.outages += 1
            if self._status.successes > trouble.successes and trouble.outages >= _ATTEMPTS_IN_OUTAGES:
                self._set_aside(batch, _FAILS_ALONE)
                return
            self._plan.clear()
            raise
        except Exception as error:  # A model can raise anything.
            self._failed(batch, error)
            return
        if noted is None:
            self._plan.clear()
            time.sleep(_BUSY_SECONDS)
            return
        self._troubles.pop(batch.first, None)
        self._status.succeeded()
        if not noted.is_linked:
            self._unlinked[noted.id] = len(noted.notes)

    def _split(self, batch: Batch) -> bool:
        """Put its parts next in the plan. False if it can be no smaller."""
        parts = batch.smaller()
        self._plan.extendleft(reversed(parts))
        return bool(parts)

    def _failed(self, batch: Batch, error: Exception) -> None:
        if isinstance(error, TooLongError) and self._split(batch):
            self._too_long.add(batch.extent)
            return
        trouble = self._troubles[batch.first] = self._trouble_of(batch)
        trouble.failures += 1
        if isinstance(error, RefusedError | TooLongError) and trouble.failures >= _ATTEMPTS:
            self._set_aside(batch, describe(error))
        elif isinstance(error, RefusedError | TooLongError):
            self._plan.appendleft(batch)
        else:
            self._status.failed(error)

    def _set_aside(self, batch: Batch, reason: str) -> None:
        self._noter.set_aside(batch)
        self._troubles.pop(batch.first, None)
        self._aside.update(record.seq for record in batch.records)
        self.has_failed = True
        logger.warning(
            "Notes were not taken on %s, from stored message number %d on, which are set aside. %s "
            "Call take_notes() to try them again.", counted(len(batch.records), "message"), batch.first, reason,
        )  # fmt: skip

    def _link(self, wishes: Wishes) -> bool:
        def is_due(row: Noted) -> bool:
            return row.id in self._unlinked or bool(wishes.to_the_end) or time.time() - row.noted_at > _OTHERS_SECONDS

        if self._linking_failures >= _ATTEMPTS:
            return False
        try:
            linked = self._noter.link(is_due, self._facts_at_once)
        except (RateLimitedError, OutageError, StorageError):
            raise
        except (RefusedError, TooLongError) as error:
            if isinstance(error, TooLongError) and self._facts_at_once > 1:
                self._facts_at_once //= 2
                return True
            logger.warning("Some facts were not compared with earlier ones, which stay current. %s", describe(error))
            linked = self._noter.link(is_due, self._facts_at_once, asks=False)
        except Exception as error:  # A model can raise anything.
            self._linking_failures += 1
            self._status.failed(error)
            return True
        self._linking_failures = 0
        if not linked:
            self._facts_at_once = _FACTS_A_LINKING
        for row_id in linked or list(self._unlinked):
            self._unlinked.pop(row_id, None)
        return bool(linked)
