"""The thread that keeps notes up to date, and how much it does without being asked."""

from __future__ import annotations

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import Runnable

from conversational.backends.mirror import Mirror
from conversational.backends.store import Store
from conversational.clock import SITTING_GAP_SECONDS
from conversational.concurrency import ForkAware
from conversational.errors import with_frames
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.batches import Batch, unnoted
from conversational.memory.notes.noting import BatchNoter
from conversational.memory.notes.transcript import Transcript
from conversational.memory.progress import Progress
from conversational.memory.worker import CLOSE_SECONDS, Worker
from conversational.records import Record

logger = logging.getLogger("conversational")

# How many calls may go, unasked, to messages that were stored before this memory was opened, or were imported: for
# one user who comes back, and in all for a `flush` or after an erasure. More than that takes `take_notes`.
CALLS_FOR_A_RETURNING_USER, CALLS_FOR_A_FLUSH = 5, 50

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15.0, 600.0
_BUSY_SECONDS = 0.2
_ATTEMPTS = 2


@dataclass
class _Job:
    """One user's, or one ownerless session's, outstanding work."""

    # Messages from this `seq` on were added through this memory, and are always noted.
    since: float = math.inf
    # How many calls older ones may take, or none of them is noted.
    allowance: float = CALLS_FOR_A_RETURNING_USER
    # Whether to note the last turns too, though their sitting may go on.
    to_the_end: bool = False
    # When to look at it next. Until then, turns in `session_id` are only counted.
    due_at: float = 0.0
    session_id: str = ""
    turns_missing: int = 0
    # Rises whenever there may be more to do.
    version: int = 0
    # Batches that have failed, by their first `seq`, and how often in this round.
    failures: dict[int, int] = field(default_factory=dict)
    rounds: int = 0


class NoteTaker(ForkAware):
    """Users take turns, a batch at a time. What is left to do is always read from the log, so a kill loses none."""

    def __init__(self, log: Store, mirror: Mirror, model: Runnable[Any, Any], embedding: Embedding | None) -> None:
        self._log, self._mirror, self._has_warned = log, mirror, False
        self._worker = Worker("notes", self._step, self._report)
        self._noter = BatchNoter(log, mirror, model, embedding, lambda: self._worker.stopped)
        super().__init__()

    def _start(self) -> None:
        self._jobs: OrderedDict[ScopeKey, _Job] = OrderedDict()
        self._calls = 0

    def stored(self, records: Sequence[Record], user_id: str | None) -> None:
        """This is on a turn's path, so it only counts."""
        with self._worker.changed:
            job = self._job(ScopeKey.widest(records[0].session_id, user_id))
            job.since = min(job.since, records[0].seq)
            job.turns_missing -= sum(record.role == "user" for record in records)
            is_live = time.time() - records[0].at < SITTING_GAP_SECONDS and records[0].session_id == job.session_id
            job.session_id = records[0].session_id
            if (job.turns_missing <= 0 or not is_live) and not job.rounds:
                self._wake(job)

    def erased(self, key: ScopeKey) -> None:
        with self._worker.changed:
            job = self._job(key)
            job.allowance = max(job.allowance, CALLS_FOR_A_FLUSH)
            self._wake(job)

    def calls_needed(
        self, session_id: str | None, user_id: str | None, at_most: float = math.inf
    ) -> dict[ScopeKey, int]:
        """For each scope that is not up to date. It stops counting once it is past `at_most`."""
        sessions = self._log.sessions(session_id=session_id, user_id=user_id)
        needed: dict[ScopeKey, int] = {}
        for key in dict.fromkeys(ScopeKey.widest(s.session_id, s.user_id) for s in sessions if s.messages):
            if calls := len(self._unnoted(key)):
                needed[key] = calls
                if (at_most := at_most - calls) < 0:
                    break
        return needed

    def flush(self) -> bool:
        """Note all that this memory was given, and any older messages if they are few."""
        if not self._finish(dict.fromkeys(list(self._jobs), 0), lambda done, total: None):
            return False
        needed = self.calls_needed(None, None, CALLS_FOR_A_FLUSH)
        if sum(needed.values()) > CALLS_FOR_A_FLUSH:
            self._warn_of_history()
            return True
        return self._finish(needed, lambda done, total: None)

    def take(self, needed: dict[ScopeKey, int], progress: Progress) -> bool:
        progress(0, sum(needed.values()))
        return self._finish(needed, progress)

    def close(self) -> None:
        """Finish what is due, if that is quick."""
        with self._worker.changed:
            self._worker.changed.wait_for(
                lambda: all(job.due_at > time.time() for job in self._jobs.values()), CLOSE_SECONDS
            )
        self._worker.stop(1)

    def _finish(self, allowances: dict[ScopeKey, int], progress: Progress) -> bool:
        """Have the thread note these scopes to their ends, and wait for it. False if the model fails."""
        with self._worker.changed:
            jobs, before, total = [self._job(key) for key in allowances], self._calls, sum(allowances.values())
            for job, calls in zip(jobs, allowances.values(), strict=True):
                job.to_the_end, job.rounds = True, 0
                job.allowance = math.inf if calls else job.allowance
                job.failures.clear()
                self._wake(job)
        done = 0
        while True:
            with self._worker.changed:
                self._worker.changed.wait_for(
                    lambda done=done: (
                        self._worker.stopped or self._calls - before != done or not any(j.to_the_end for j in jobs)
                    )  # type: ignore[misc]
                )
                done, is_over = self._calls - before, self._worker.stopped or not any(job.to_the_end for job in jobs)
            progress(min(done, total), total)
            if is_over:
                return not self._worker.stopped and not any(job.rounds for job in jobs)

    def _job(self, key: ScopeKey) -> _Job:
        return self._jobs.get(key) or self._jobs.setdefault(key, _Job())

    def _wake(self, job: _Job) -> None:
        job.due_at, job.version = 0, job.version + 1
        self._worker.wake()

    def _step(self) -> float | None:
        with self._worker.changed:
            now = time.time()
            if not (key := next((key for key, job in self._jobs.items() if job.due_at <= now), None)):
                return min((job.due_at - now for job in self._jobs.values()), default=None)
            self._jobs.move_to_end(key)
        try:
            self._work_on(key, job := self._jobs[key])
        except Exception as error:  # This user's log could not be read, which need not hold up the others.
            self._report(error)
            with self._worker.changed:
                self._end_round(job)
        return 0

    def _work_on(self, key: ScopeKey, job: _Job) -> None:
        version, batches = job.version, self._unnoted(key)
        if sum(batch.records[-1].seq < job.since for batch in batches) > job.allowance:
            self._warn_of_history()
            batches = [batch for batch in batches if batch.records[-1].seq >= job.since]
        due = [batch for batch in batches if job.to_the_end or batch.due_at <= time.time()]
        # One batch that always fails must not hold up the next, but two in a row mean that the model is at fault.
        given_up = [batch for batch in due if job.failures.get(batch.records[0].seq, 0) >= _ATTEMPTS]
        if len(given_up) < 2 and (batch := next((batch for batch in due if batch not in given_up), None)):
            self._attempt(key, job, batch)
            return
        with self._worker.changed:
            if job.version != version:
                return
            if given_up:
                self._end_round(job)
            elif batches:
                job.rounds, job.due_at = 0, min(batch.due_at for batch in batches)
                job.turns_missing = min(batch.turns_missing for batch in batches)
            else:
                job.to_the_end, job.rounds = False, 0
                del self._jobs[key]
            self._worker.changed.notify_all()

    def _attempt(self, key: ScopeKey, job: _Job, batch: Batch) -> None:
        first, is_done = batch.records[0].seq, False
        try:
            is_done = self._noter.note(key, batch)
        except Exception as error:  # A model can raise anything.
            self._report(error)
            job.failures[first] = job.failures.get(first, 0) + 1
        with self._worker.changed:
            self._calls += is_done
            job.due_at = 0 if is_done else time.time() + _BUSY_SECONDS
            self._worker.changed.notify_all()

    def _end_round(self, job: _Job) -> None:
        """Try again later, and let whoever waits know that it failed."""
        job.to_the_end, job.rounds = False, job.rounds + 1
        job.due_at = time.time() + min(_FIRST_PAUSE_SECONDS * 2 ** min(job.rounds - 1, 9), _LONGEST_PAUSE_SECONDS)
        job.failures.clear()
        self._worker.changed.notify_all()

    def _unnoted(self, key: ScopeKey) -> list[Batch]:
        is_a_users = key.session_id and self._log.owner_of(key.session_id)
        return [] if is_a_users else unnoted(Transcript(self._log, self._mirror, key))

    def _report(self, error: Exception) -> None:
        if not self._worker.stopped:
            logger.warning("Notes were not taken, and will be tried again. %s", with_frames(error))

    def _warn_of_history(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "There is a long history that has no notes, and only new messages will get them. To note it all, "
                "call memory.take_notes(), or run `conversational notes`, which first shows the number of calls."
            )
