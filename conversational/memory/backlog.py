"""Records that wait for their vectors, and the thread that works through them.

Nothing here needs to survive a crash: a record with no vector is noticed, and queued again, when its scope is used.
"""

from __future__ import annotations

import atexit
import functools
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from conversational.concurrency import ForkAware
from conversational.errors import describe
from conversational.records import Record

# The worker lets the turn that queued a record finish first, instead of competing with it for the interpreter.
_LINGER_SECONDS = 0.02
_IDLE_SECONDS = 5.0
_RETRY_SECONDS = 15.0
_FAILURES_IN_A_ROW = 3
_BATCH_RECORDS = 256


class Backlog(ForkAware):
    def __init__(self, work: Callable[[Sequence[Record]], None], warn: Callable[[str], None], batch_chars: int) -> None:
        # Called with a finished batch when there is no other work.
        self.when_idle: Callable[[Sequence[Record]], None] = lambda records: None
        self._work, self._warn, self._batch_chars = work, warn, batch_chars
        self.stopped = False
        super().__init__()

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._queue: OrderedDict[int, Record] = OrderedDict()
        self._working: set[int] = set()
        # Records of a batch that failed. Each is tried alone, so that one bad text cannot hold up the rest.
        self._suspects: set[int] = set()
        self._failures = 0
        self._stalled = False
        self._waiting = 0
        self._thread: threading.Thread | None = None
        self.error: str | None = None

    def __len__(self) -> int:
        return len(self._queue) + len(self._working)

    def put(self, records: Sequence[Record]) -> None:
        with self._changed:
            self._queue.update((record.seq, record) for record in records if record.seq not in self._working)
            self._wake()

    def discard(self, seqs: Collection[int]) -> None:
        with self._changed:
            for seq in seqs:
                self._queue.pop(seq, None)
                self._working.discard(seq)
                self._suspects.discard(seq)
            self._changed.notify_all()

    def wait(self, seconds: float | None, seqs: Collection[int] | None = None, *, at_most: int = 0) -> bool:
        """Wait until these records (by default all but `at_most`) are done, the embedder fails, or time is up."""

        def done() -> bool:
            if seqs is None:
                return len(self) <= at_most
            return not any(seq in self._queue or seq in self._working for seq in seqs)

        with self._changed:
            for seq in reversed(list(seqs or ())):
                if seq in self._queue:
                    self._queue.move_to_end(seq, last=False)
            self._waiting += 1
            try:
                self._wake()
                self._changed.wait_for(lambda: done() or self._stalled or self.stopped, seconds)
            finally:
                self._waiting -= 1
            return done()

    def stop(self, seconds: float) -> None:
        with self._changed:
            self.stopped, thread = True, self._thread
            self._queue.clear()
            self._changed.notify_all()
        if thread is not None:
            thread.join(seconds)

    def _wake(self) -> None:
        self._stalled, self._failures = False, 0
        if self._thread is None and self._queue and not self.stopped:
            _running().add(self)
            self._thread = threading.Thread(target=self._run, name="conversational-embedder", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _run(self) -> None:
        while batch := self._next_batch():
            error = None
            try:
                self._work(batch)
            except Exception as failure:  # The text is safe in the log, and this thread has no caller to tell.
                error = describe(failure)
                if not self.stopped:
                    self._warn(error)
            self._finish(batch, error)
            if not self._queue and not self.stopped:
                with suppress(Exception):  # It only does ahead of time what the next call would do, and report.
                    self.when_idle(batch)

    def _next_batch(self) -> list[Record]:
        with self._changed:
            while not self.stopped and (self._stalled or not self._queue):
                if self._stalled and not self._changed.wait_for(
                    lambda: not self._stalled or self.stopped, _RETRY_SECONDS
                ):
                    self._stalled, self._failures = False, 0
                if not self._changed.wait_for(lambda: self._queue or self.stopped, _IDLE_SECONDS):
                    break
                self._changed.wait_for(lambda: self._waiting or self.stopped, _LINGER_SECONDS)
            batch: list[Record] = []
            chars = 0
            while self._queue and len(batch) < _BATCH_RECORDS and chars < self._batch_chars:
                suspect = next(iter(self._queue)) in self._suspects
                if not (suspect and batch):
                    batch.append(self._queue.popitem(last=False)[1])
                    chars += len(batch[-1].text)
                if suspect:
                    break
            self._working = {record.seq for record in batch}
            if not batch:
                self._thread = None
            return batch

    def _finish(self, batch: Sequence[Record], error: str | None) -> None:
        with self._changed:
            if error is None:
                self._failures = 0
                self._suspects -= self._working
                self.error = self.error if self._suspects else None
            else:
                self._queue.update((record.seq, record) for record in batch if record.seq in self._working)
                self._suspects |= self._working
                self._failures += 1
                self._stalled, self.error = self._failures >= _FAILURES_IN_A_ROW, error
            self._working = set()
            self._changed.notify_all()


@functools.cache
def _running() -> weakref.WeakSet[Backlog]:
    """A daemon thread that is inside native code when the interpreter ends can abort the process."""
    backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()

    def stop_all() -> None:
        deadline = time.monotonic() + 3
        for backlog in list(backlogs):
            backlog.stop(max(0, deadline - time.monotonic()))

    atexit.register(stop_all)
    return backlogs
