"""The threads that keep notes up to date, and how much they do without being asked."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from conversational.backends.store import Store
from conversational.clock import SITTING_GAP_SECONDS
from conversational.concurrency import ForkAware
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.job import Job, Wishes
from conversational.memory.notes.model import NoteModel
from conversational.memory.notes.noting import Noter, Tools
from conversational.memory.notes.status import Status, report_failure
from conversational.memory.policy import Policy
from conversational.memory.progress import Progress
from conversational.memory.worker import CLOSE_SECONDS, Worker
from conversational.recall.secrets import KnownSecrets
from conversational.records import Record, Session

# How many calls a `flush` may spend on messages that did not come through this memory. More takes `take_notes`.
CALLS_FOR_A_FLUSH = 50
_CALLS_AT_ONCE = 4

# For each scope, its sessions that are not up to date, with the number of their batches.
Needed = dict[ScopeKey, dict[str, int]]


@dataclass
class _Entry:
    """A job in the queue. Until it is due, turns in `session_id` are only counted."""

    job: Job
    wishes: Wishes = field(default_factory=Wishes)
    due_at: float = 0.0
    session_id: str = ""
    turns_missing: int = 0
    is_busy: bool = False
    # Whether a caller has asked for more since its last step began; and whether one is waiting for it.
    has_news: bool = False
    is_awaited_anew: bool = False


class NoteTaker(ForkAware):
    """Users take turns, a call at a time. What is left to do is always read from the log, so a kill loses none."""

    def __init__(
        self,
        log: Store,
        policy: Policy,
        model: NoteModel,
        embedding: Embedding | None,
        secrets_of: Callable[[ScopeKey], KnownSecrets],
    ) -> None:
        self._log, self._worker = log, Worker("notes", self._step, report_failure, threads=_CALLS_AT_ONCE)
        self._tools = Tools(log, policy, model, embedding, secrets_of, lambda: self._worker.stopped)
        self._status = Status(log, self._worker)
        super().__init__()

    def _start(self) -> None:
        self._entries: OrderedDict[ScopeKey, _Entry] = OrderedDict()

    def stored(self, records: Sequence[Record], user_id: str | None) -> None:
        """This is on a turn's path, so it only counts."""
        session_id = records[0].session_id
        with self._worker.changed:
            entry = self._entry(ScopeKey.widest(session_id, user_id))
            entry.wishes.since.setdefault(session_id, records[0].seq)
            entry.wishes.sessions.add(session_id)
            entry.turns_missing -= sum(record.role == "user" for record in records)
            is_live = time.time() - records[0].at < SITTING_GAP_SECONDS and session_id == entry.session_id
            entry.session_id, entry.has_news = session_id, True
            if entry.turns_missing <= 0 or not is_live:
                self._wake(entry)

    def erased(self, user_id: str | None, again: Mapping[str, Collection[int]]) -> None:
        with self._worker.changed:
            for session_id, seqs in again.items():
                entry = self._entry(ScopeKey.widest(session_id, user_id))
                entry.wishes.sessions.add(session_id)
                entry.wishes.owed.update(seqs)
                self._wake(entry)

    def needed(self, session_id: str | None, user_id: str | None, at_most: float = math.inf) -> Needed:
        """It stops counting once it is past `at_most`. With no such limit, what is set aside counts too."""
        needed: Needed = {}
        finished: list[Session] = []
        for session in self._status.unfinished(self._log.sessions(session_id=session_id, user_id=user_id)):
            noter = Noter(self._tools, key := ScopeKey.widest(session.session_id, session.user_id))
            batches = len(noter.plan(session, 0, with_set_aside=at_most == math.inf))
            if batches or noter.has_unlinked(session):
                needed.setdefault(key, {})[session.session_id] = batches
            elif noter.is_settled(session):
                finished.append(session)
            if (at_most := at_most - batches) < 0:
                break
        self._status.finished(finished)
        return needed

    def flush(self) -> bool:
        """Note all that this memory was given, and any older messages if they are few."""
        with self._worker.changed:
            own = {key: dict.fromkeys(list(entry.wishes.sessions), 0) for key, entry in self._entries.items()}
        if not self._finish(own, lambda done, total: None, are_old=False):
            return False
        needed = self.needed(None, None, CALLS_FOR_A_FLUSH)
        if calls_for(needed) > CALLS_FOR_A_FLUSH:
            self._status.warn_of_history()
            return True
        return self._finish(needed, lambda done, total: None)

    def take(self, needed: Needed, progress: Progress) -> bool:
        progress(0, calls_for(needed))
        return self._finish(needed, progress, with_set_aside=True)

    def close(self) -> None:
        """Finish what is due, if that is quick."""
        self._worker.wait(lambda: all(entry.due_at > time.time() for entry in self._entries.values()), CLOSE_SECONDS)
        self._worker.stop(1)

    def _finish(
        self, needed: Needed, progress: Progress, *, are_old: bool = True, with_set_aside: bool = False
    ) -> bool:
        """Have the threads note these sessions to their ends, and wait for them. False if the model fails."""
        with self._worker.changed:
            entries = [self._entry(key) for key in needed]
            for entry, sessions in zip(entries, needed.values(), strict=True):
                entry.wishes.sessions.update(sessions)
                entry.wishes.to_the_end.update(sessions)
                entry.wishes.unlimited.update(sessions if are_old else ())
                entry.wishes.with_set_aside, entry.is_awaited_anew = with_set_aside, True
                self._wake(entry)
            self._worker.retry_now()
            before = seen = self._status.successes

        def is_over() -> bool:
            return not any(entry.wishes.to_the_end for entry in entries)

        total = calls_for(needed)
        while not is_over():
            if not self._worker.wait(lambda seen=seen: is_over() or self._status.successes != seen):  # type: ignore[misc]
                return False
            seen = self._status.successes
            progress(min(seen - before, total), total)
        return not any(entry.job.has_failed for entry in entries)

    def _entry(self, key: ScopeKey) -> _Entry:
        if key not in self._entries:
            self._entries[key] = _Entry(Job(Noter(self._tools, key), self._status))
        return self._entries[key]

    def _wake(self, entry: _Entry) -> None:
        entry.due_at, entry.has_news = 0, True
        self._worker.wake()

    def _step(self) -> float | None:
        with self._worker.changed:
            now, idle = time.time(), [(key, entry) for key, entry in self._entries.items() if not entry.is_busy]
            due = [(key, entry) for key, entry in idle if entry.due_at <= now]
            if not due:
                return min((entry.due_at - now for _, entry in idle), default=None)
            if len(due) > 1:
                self._worker.wake()
            key, entry = due[0]
            self._entries.move_to_end(key)
            if entry.is_awaited_anew:
                entry.job.try_again()
            entry.is_busy, entry.has_news, entry.is_awaited_anew = True, False, False
        has_worked = True
        try:
            has_worked = entry.job.step(entry.wishes)
        finally:
            with self._worker.changed:
                entry.is_busy = False
                if not has_worked and not entry.has_news:
                    self._rest(key, entry)
                self._worker.changed.notify_all()
        return 0

    def _rest(self, key: ScopeKey, entry: _Entry) -> None:
        """Let whoever waits know that nothing more is due."""
        entry.wishes.to_the_end, entry.wishes.with_set_aside = set(), False
        if entry.job.due_at is None:
            del self._entries[key]
        else:
            entry.due_at = entry.job.due_at
            entry.turns_missing = min((batch.turns_missing for batch in entry.job.waiting), default=1)


def calls_for(needed: Needed) -> int:
    return sum(sum(sessions.values()) for sessions in needed.values())
