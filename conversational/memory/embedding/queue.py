"""Records that wait to be derived, in an order that is fair between users. The worker holds the lock."""

from __future__ import annotations

import heapq
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from conversational.memory.embedding.tasks import Task

_BATCH_RECORDS = 256
# An owner with no more text than this waiting is in a live chat, and not importing or pasting in bulk.
_LIGHT_CHARS = 8000
_RECENT_SECONDS = 60.0
_URGENT = -1


@dataclass
class _Line:
    """One owner's tasks, as a heap of (order of magnitude, negated seq). It may hold entries of finished tasks."""

    heap: list[tuple[int, int]] = field(default_factory=list)
    chars: int = 0


class FairQueue:
    """Owners take turns, and each one's short and new messages go first. An owner is a user, or else a session.

    Owners with little waiting share one batch. Such batches alternate with those of one heavy owner at a time.
    """

    def __init__(self) -> None:
        self._tasks: dict[int, Task] = {}
        self._lines: OrderedDict[str, _Line] = OrderedDict()
        self._light_went_last = False
        self._last_owner = ""
        self._owner_changed_at = -_RECENT_SECONDS

    def __len__(self) -> int:
        return len(self._tasks)

    def get(self, seq: int) -> Task | None:
        return self._tasks.get(seq)

    @property
    def is_shared(self) -> bool:
        """Whether several owners have had work lately, so that no batch should take long."""
        return len(self._lines) > 1 or time.monotonic() - self._owner_changed_at < _RECENT_SECONDS

    def put(self, task: Task) -> None:
        if self._last_owner not in ("", task.owner):
            self._owner_changed_at = time.monotonic()
        self._last_owner = task.owner
        if task.record.seq not in self._tasks:
            self._tasks[task.record.seq] = task
            line = self._lines.setdefault(task.owner, _Line())
            line.chars += _size(task)
            heapq.heappush(line.heap, (_size(task).bit_length(), -task.record.seq))

    def hurry(self, tasks: Iterable[Task]) -> None:
        """Put short tasks at the front of their owner's line."""
        for task in tasks:
            if task.record.seq in self._tasks and _size(task) <= _LIGHT_CHARS:
                heapq.heappush(self._lines[task.owner].heap, (_URGENT, -task.record.seq))

    def discard(self, seqs: Collection[int]) -> None:
        for seq in seqs:
            if task := self._tasks.pop(seq, None):
                self._lines[task.owner].chars -= _size(task)
                if not self._lines[task.owner].chars:
                    del self._lines[task.owner]

    def take(self, chars: int) -> list[Task]:
        """Remove and return about `chars` characters of work. A task that is longer than that comes alone."""
        light = [owner for owner, line in self._lines.items() if line.chars <= _LIGHT_CHARS]
        heavy = [owner for owner, line in self._lines.items() if line.chars > _LIGHT_CHARS]
        self._light_went_last = bool(light) and not (heavy and self._light_went_last)
        owners = light if self._light_went_last else heavy[:1]
        room = max(chars, _LIGHT_CHARS) if self._light_went_last else chars
        batch: list[Task] = []
        for owner in owners:
            self._lines.move_to_end(owner)
            while task := self._first_of(owner):
                room -= _size(task)
                if batch and (room < 0 or len(batch) == _BATCH_RECORDS):
                    return batch
                batch.append(task)
                self.discard([task.record.seq])
        return batch

    def _first_of(self, owner: str) -> Task | None:
        heap = self._lines[owner].heap if owner in self._lines else []
        while heap:
            if (task := self._tasks.get(-heap[0][1])) and task.owner == owner:
                return task
            heapq.heappop(heap)
        return None


def _size(task: Task) -> int:
    return len(task.record.text) + 1
