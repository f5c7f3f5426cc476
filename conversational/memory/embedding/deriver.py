"""Derive each message's analysis and vectors in the background, fairly between users, and keep them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from conversational.concurrency import ForkAware
from conversational.errors import StorageError, describe
from conversational.memory.embedding.embedding import Embedding
from conversational.memory.embedding.queue import FairQueue
from conversational.memory.embedding.tasks import Task, advance
from conversational.memory.shelf import Shelf
from conversational.memory.worker import CLOSE_SECONDS, Worker
from conversational.messages import readable
from conversational.records import Record

logger = logging.getLogger("conversational")

# A longer backlog is left in the log, to be found when its scopes are used or flushed.
_MAX_BACKLOG = 50_000
_WORDS_ONLY_CHARS = 50_000
_YIELD_SECONDS, _REFUSED_SECONDS = 0.1, 60.0
_HURRIED = 64


class Deriver(ForkAware):
    """`when_idle` gets a finished batch's records, if there is no other work."""

    def __init__(
        self, shelf: Shelf, embedding: Embedding | None, when_idle: Callable[[Sequence[Record]], None]
    ) -> None:
        self._shelf, self._embedding, self._when_idle = shelf, embedding, when_idle
        self.worker = Worker("deriver", self._step, lambda error: self.warn(describe(error)))
        self._warned: set[str] = set()
        super().__init__()

    def _start(self) -> None:
        self._queue = FairQueue()
        self._working: dict[int, Task] = {}
        # Tasks whose text the embedder refused, and when each is tried again.
        self._refused: dict[int, tuple[Task, float]] = {}
        self._overflowed: dict[str, str] = {}
        # Work for when the queue is empty. Each step is short. One that raises is asked for again when needed.
        self._chores: dict[str, Iterator[None]] = {}

    def __len__(self) -> int:
        return len(self._queue) + len(self._working)

    @property
    def error(self) -> str | None:
        return self.worker.error or next((task.refusal for task, _ in list(self._refused.values())), None)

    def warn(self, error: str) -> None:
        """Log each kind of trouble once, until vectors are made again."""
        if error not in self._warned:
            self._warned.add(error)
            logger.warning("Recall is degraded, and will catch up when it can. %s", error)

    def put(self, records: Iterable[Record], owner: str, *, begin: bool = True) -> None:
        """Unless it is to `begin`, they wait for the next call, or for whoever needs them."""
        if not self._embedding and self._shelf.space():  # What it wrote could take the place of paid vectors.
            return
        with self.worker.changed:
            for record in records:
                if record.seq in self._refused and self._refused[record.seq][1] <= time.monotonic():
                    del self._refused[record.seq]
                if len(self) > _MAX_BACKLOG:
                    self._overflowed[record.session_id] = owner
                elif not self._task(record.seq) and record.seq not in self._refused:
                    self._queue.put(Task(record, owner))
            if begin and len(self._queue):
                self.worker.wake()

    def do_later(self, name: str, chore: Iterator[None]) -> None:
        with self.worker.changed:
            if self._chores.setdefault(name, chore) is chore:
                self.worker.wake()

    def discard(self, seqs: Collection[int]) -> None:
        """For records that have been erased or edited."""
        with self.worker.changed:
            self._queue.discard(seqs)
            for seq in seqs:
                self._working.pop(seq, None)
                self._refused.pop(seq, None)
            self.worker.changed.notify_all()
        self._shelf.discard(seqs)
        if self._embedding:
            self._embedding.forget_queries()
            try:
                if self._embedding.index and seqs and (space := self._shelf.space()):
                    self._embedding.index.remove(space.name, seqs)
            except StorageError as error:
                logger.warning("The index still holds vectors of deleted messages; reindex() removes them. %s", error)

    def wait_for(self, seqs: Collection[int], seconds: float, *, once: bool) -> None:
        """Wait for these records. With `once`, one that has had its `seconds` from an earlier caller gets no more."""
        with self.worker.changed:
            now = time.monotonic()
            tasks = [task for seq in seqs if (task := self._task(seq))]
            for task in tasks:
                task.awaited_since = task.awaited_since or now
            if once:
                tasks = [task for task in tasks if now - (task.awaited_since or now) < seconds]
            if len(tasks) <= _HURRIED:
                self._queue.hurry(tasks)
            self.worker.wait(lambda: not any(self._task(task.record.seq) for task in tasks), seconds)

    def keep_pace(self, lead: int) -> None:
        """Hold a bulk writer back until all but so many of its records are done."""
        if not self.error:
            self.worker.wait(lambda: len(self) <= lead)

    def flush(self, seconds: float = math.inf) -> bool:
        """False if time ran out, or the embedder fails or refuses some."""
        with self.worker.changed:
            for task, _ in self._refused.values():
                self._queue.put(task)
            if len(self._queue):
                self.worker.wake()
            self._refused.clear()
        self.worker.retry_now()
        while self.worker.wait(lambda: not len(self) and not self._chores, seconds):
            if not self._overflowed or seconds < math.inf:
                return not self._refused
            session_id, owner = self._overflowed.popitem()
            self.put(map(readable, self._shelf.log.read(session_id)), owner)
        return False

    def close(self) -> None:
        try:
            self._chores.clear()
            if not self.error:  # A failing embedder is not worth the wait; the next process catches up.
                self.flush(CLOSE_SECONDS)
        finally:
            if self._embedding:
                self._embedding.batcher.is_stopped = True
            self.worker.stop(1)
            if self._embedding:
                with suppress(StorageError):
                    self._embedding.close()

    def _task(self, seq: int) -> Task | None:
        return self._working.get(seq) or self._queue.get(seq)

    def _step(self) -> float | None:
        embedding = self._embedding
        if embedding and not self.worker.waiting:  # A turn's query goes first.
            embedding.stop(_YIELD_SECONDS)
        with self.worker.changed:
            chars = embedding.batcher.batch_chars(is_shared=self._queue.is_shared) if embedding else _WORDS_ONLY_CHARS
            batch = self._queue.take(chars)
            self._working = {task.record.seq: task for task in batch}
        if batch:
            self._derive(batch)
        else:
            self._do_chore()
        if len(self._queue) or self._chores:
            return 0
        if batch and not self.worker.stopped:
            with suppress(Exception):  # It only does ahead of time what the next call would do, and report.
                self._when_idle([task.record for task in batch])
        return None

    def _derive(self, batch: Sequence[Task]) -> None:
        """If this raises, the batch stays whole: the embedder or the store is failing, and not one text."""
        try:
            advance(batch, self._shelf, self._embedding, self.warn)
        finally:
            with self.worker.changed:
                for task in batch:
                    if self._working.get(task.record.seq) is task and task.refusal:
                        self._refused[task.record.seq] = task, time.monotonic() + _REFUSED_SECONDS
                    elif self._working.get(task.record.seq) is task and not task.is_done:
                        self._queue.put(task)
                self._working = {}
                self.worker.changed.notify_all()
        if any(task.is_done for task in batch) and not any(task.warning for task in batch):
            self._warned.clear()

    def _do_chore(self) -> None:
        for name, chore in list(self._chores.items())[:1]:
            is_over = True
            try:
                is_over = next(chore, True) is True
            finally:
                if is_over:
                    self._chores.pop(name, None)
