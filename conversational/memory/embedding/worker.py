"""The thread that works through the queue, and how it backs off.

Nothing here needs to survive a crash: a record with no vector is noticed, and queued again, when its scope is used.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from conversational.concurrency import ForkAware, stop_at_exit
from conversational.errors import RateLimitedError, describe
from conversational.memory.embedding.queue import FairQueue, Task
from conversational.records import Record

# The worker lets the turn that queued a record finish first, instead of competing with it for the interpreter.
_LINGER_SECONDS = 0.02
_YIELD_SECONDS = 0.1
_IDLE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 15.0
_REFUSED_SECONDS = 60.0
# A caller who waits for the worker gives up after so many failures in a row, or so many rate limits.
_FAILURES_IN_A_ROW, _RATE_LIMITS_IN_A_ROW = 2, 10
_LONGEST_PAUSE_WAITED_OUT = 60.0
_HURRIED = 64


class Outcome(NamedTuple):
    """What is left of a batch: long tasks that are not finished, and those whose text the embedder refuses."""

    unfinished: Sequence[Task] = ()
    refused: Sequence[Task] = ()
    error: str | None = None


class Worker(ForkAware):
    """Calls `work` with batches of `batch_chars(is_shared)` characters. Its thread ends when there is nothing to do."""

    def __init__(
        self, work: Callable[[Sequence[Task]], Outcome], batch_chars: Callable[[bool], int], warn: Callable[[str], None]
    ) -> None:
        # Called with a finished batch's records when there is no other work.
        self.when_idle: Callable[[Sequence[Record]], None] = lambda records: None
        self._work, self._batch_chars, self._warn = work, batch_chars, warn
        self.stopped = False
        super().__init__()

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._queue = FairQueue()
        self._working: dict[int, Task] = {}
        # Tasks whose text the embedder refused, and when each is tried again.
        self._refused: dict[int, tuple[Task, float]] = {}
        self._chore: Callable[[], None] | None = None
        self._failures = self._waiting = self._queries = 0
        self._rate_limited = False
        self._paused_until = 0.0
        self._thread: threading.Thread | None = None
        self.error: str | None = None

    def __len__(self) -> int:
        return len(self._queue) + len(self._working)

    def put(self, records: Sequence[Record], owner: str, texts: list[str] | None = None) -> None:
        with self._changed:
            for record in records:
                if record.seq in self._refused and self._refused[record.seq][1] <= time.monotonic():
                    del self._refused[record.seq]
                if record.seq not in self._working and record.seq not in self._refused:
                    self._queue.put(Task(record, owner, texts))
            self._wake()

    def is_wanted(self, task: Task) -> bool:
        """False if its record has been erased or edited since its batch began."""
        return self._working.get(task.record.seq) is task

    def do_later(self, chore: Callable[[], None]) -> None:
        """Call `chore` on the thread once the queue is empty. `drain` waits for it too."""
        with self._changed:
            self._chore = chore
            self._wake()

    def discard(self, seqs: Collection[int]) -> None:
        with self._changed:
            self._queue.discard(seqs)
            for seq in seqs:
                self._working.pop(seq, None)
                self._refused.pop(seq, None)
            self._changed.notify_all()

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """While a query is embedded, no new batch starts. If it succeeds, an outage is over. A rate limit is not."""
        with self._changed:
            self._queries += 1
        try:
            yield
            self._retry_now()
        finally:
            with self._changed:
                self._queries -= 1
                if self._queue:
                    self._changed.notify_all()

    def wait_for(self, seqs: Collection[int], seconds: float, *, once: bool) -> None:
        """Wait for these records. With `once`, one that has had its `seconds` from an earlier caller gets no more."""
        with self._changed:
            now = time.monotonic()
            tasks = [task for seq in seqs if (task := self._task(seq))]
            for task in tasks:
                task.awaited_since = task.awaited_since or now
            if once:
                tasks = [task for task in tasks if now - (task.awaited_since or now) < seconds]
            if len(tasks) <= _HURRIED:
                self._queue.hurry(tasks)
            self._wait(lambda: not any(self._task(task.record.seq) for task in tasks), seconds)

    def drain(self, seconds: float = math.inf, *, at_most: int = 0) -> bool:
        """Wait until `at_most` records are left. False if time ran out, or the embedder fails or refuses some."""
        with self._changed:
            self._retry_now()
            if not at_most:
                for task, _ in self._refused.values():
                    self._queue.put(task)
                self._refused.clear()
            done = self._wait(lambda: len(self) <= at_most and not (self._chore and not at_most), seconds)
            return done and not self._refused

    def stop(self, seconds: float) -> None:
        with self._changed:
            self.stopped, thread, self._queue = True, self._thread, FairQueue()
            self._changed.notify_all()
        if thread is not None:
            thread.join(seconds)

    def _task(self, seq: int) -> Task | None:
        return self._working.get(seq) or self._queue.get(seq)

    def _retry_now(self) -> None:
        with self._changed:
            if self._failures and not self._rate_limited:
                self._failures, self._paused_until = 0, 0.0
                self._changed.notify_all()

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds

        def hopeless() -> bool:
            if self.stopped or self._paused_until > min(deadline, time.monotonic() + _LONGEST_PAUSE_WAITED_OUT):
                return True
            return self._failures >= (_RATE_LIMITS_IN_A_ROW if self._rate_limited else _FAILURES_IN_A_ROW)

        self._waiting += 1
        try:
            self._wake()
            self._changed.wait_for(lambda: done() or hopeless(), None if seconds == math.inf else seconds)
        finally:
            self._waiting -= 1
        return done()

    def _wake(self) -> None:
        if self._thread is None and (self._queue or self._chore) and not self.stopped:
            stop_at_exit(self)
            self._thread = threading.Thread(target=self._run, name="conversational-embedder", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _run(self) -> None:
        while (batch := self._next_batch()) is not None:
            chore = None if batch else self._chore
            try:
                outcome = self._work(batch) if batch else Outcome()
                if chore:
                    chore()
            except Exception as error:  # The text is safe in the log, and this thread has no caller to tell.
                self._back_off(batch, error)
                continue
            self._finish(outcome, chore)
            if batch and not self._queue and not self.stopped:
                with suppress(Exception):  # It only does ahead of time what the next call would do, and report.
                    self.when_idle([task.record for task in batch])

    def _next_batch(self) -> list[Task] | None:
        """An empty batch stands for the chore, and None for the end of the thread."""
        with self._changed:
            if not self._queue and self._changed.wait_for(
                lambda: self._queue or self._chore or self.stopped, _IDLE_SECONDS
            ):
                self._changed.wait_for(lambda: self._waiting or self.stopped, _LINGER_SECONDS)
            while not self.stopped and (pause := self._paused_until - time.monotonic()) > 0:
                self._changed.wait(pause)
            self._changed.wait_for(lambda: not self._queries or self._waiting or self.stopped, _YIELD_SECONDS)
            if self.stopped or not (self._queue or self._chore):
                self._thread = None
                return None
            batch = self._queue.take(self._batch_chars(self._queue.is_shared))
            self._working = {task.record.seq: task for task in batch}
            return batch

    def _finish(self, outcome: Outcome, chore: Callable[[], None] | None) -> None:
        if outcome.error:
            self._warn(outcome.error)
        with self._changed:
            for task in outcome.refused:
                if task.record.seq in self._working:
                    self._refused[task.record.seq] = (task, time.monotonic() + _REFUSED_SECONDS)
            if chore:
                self._chore = None
            self._failures, self._rate_limited = 0, False
            self.error = outcome.error or (self.error if self._refused else None)
            self._put_back(outcome.unfinished)

    def _back_off(self, batch: Sequence[Task], error: Exception) -> None:
        """The batch stays whole: it is the embedder that fails, and not one of the texts."""
        if not self.stopped:
            self._warn(describe(error))
        with self._changed:
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 10), _LONGEST_PAUSE_SECONDS)
            self._rate_limited = isinstance(error, RateLimitedError)
            if isinstance(error, RateLimitedError) and error.retry_after is not None:
                pause = max(error.retry_after, _FIRST_PAUSE_SECONDS)
            self._failures += 1
            self._paused_until, self.error = time.monotonic() + pause, describe(error)
            self._put_back(batch)

    def _put_back(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.record.seq in self._working and not self.stopped:
                self._queue.put(task)
        self._working = {}
        self._changed.notify_all()
