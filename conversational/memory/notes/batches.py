"""Which of a session's messages are still to be noted, cut into the batches that the model gets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from conversational.clock import SITTING_GAP_SECONDS
from conversational.messages import annotations_of
from conversational.records import ACTION, Record

TURNS = 10
MAX_MESSAGES = 40
# The most of one message that the model reads, and of one batch.
USER_CHARS, OTHER_CHARS, BATCH_CHARS = 3000, 600, 16_000
CONTEXT_MESSAGES, CONTEXT_CHARS = 2, 300

_MOST_KINDS_OF_METADATA = 3
_LEAST_CHARS = 300


class Batch(NamedTuple):
    """Messages of one sitting, and the few before them in it. Together they are all that its notes can hold."""

    records: list[Record]
    context: list[Record]
    # How many more turns would fill it, and when it is due without them.
    turns_missing: int = 0
    due_at: float = 0.0
    # The most of one message that the model reads.
    chars: int = USER_CHARS

    @property
    def first(self) -> int:
        return self.records[0].seq

    @property
    def extent(self) -> tuple[int, int, int]:
        """What tells it from its own parts."""
        return self.first, self.records[-1].seq, self.chars

    @property
    def session_id(self) -> str:
        return self.records[0].session_id

    def smaller(self) -> list[Batch]:
        """Its halves; or one turn with less of its text, and then in halves; or nothing, if it can be no smaller."""
        if asked := [place for place, record in enumerate(self.records) if record.role == "user" and place]:
            return self._cut(min(asked, key=lambda place: abs(2 * place - len(self.records))))
        if (chars := min(self.chars, max(len(record.text) for record in self.records)) // 2) >= _LEAST_CHARS:
            return [Batch(self.records, [], chars=chars)]
        return self._cut(len(self.records) // 2) if len(self.records) > 2 else []

    def _cut(self, place: int) -> list[Batch]:
        first, second = self.records[:place], self.records[place:]
        return [
            Batch(first, self.context, chars=self.chars),
            Batch(second, first[-CONTEXT_MESSAGES:], chars=self.chars),
        ]


def unnoted(records: Sequence[Record], covered: Collection[int], latest: float) -> Iterator[Batch]:
    """`records` are a session's, without abandoned branches. `latest` is the time of its user's latest message."""
    spoken = [record for record in records if record.role in ("user", "assistant", ACTION) and record.text.strip()]
    for sitting in _sittings(spoken):
        # Two sessions may go on side by side, so a later message elsewhere ends a sitting only after a while.
        is_over = sitting[-1] is not spoken[-1] or latest - sitting[-1].at > SITTING_GAP_SECONDS / 6
        for part in _by_metadata(sitting) if any(record.seq not in covered for record in sitting) else ():
            yield from _batches(part, covered, 0 if is_over else sitting[-1].at + SITTING_GAP_SECONDS)


def read_length(record: Record, most: int = USER_CHARS) -> int:
    return min(len(record.text), most, USER_CHARS if record.role == "user" else OTHER_CHARS)


def _sittings(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    starts = [n for n in range(1, len(records)) if abs(records[n].at - records[n - 1].at) > SITTING_GAP_SECONDS]
    return (records[start:end] for start, end in pairwise([0, *starts, len(records)]) if end > start)


def _by_metadata(sitting: Sequence[Record]) -> list[Sequence[Record]]:
    """`where` shows a note only if it shows all of its batch. But metadata that differs on every turn is no divide."""
    parts: dict[str, list[Record]] = {}
    for record in sitting:
        parts.setdefault(repr(sorted((annotations_of(record).metadata or {}).items())), []).append(record)
    return list(parts.values()) if len(parts) <= _MOST_KINDS_OF_METADATA else [sitting]


def _batches(records: Sequence[Record], covered: Collection[int], due_at: float) -> Iterator[Batch]:
    def batch(start: int, end: int) -> Batch:
        return Batch(list(records[start:end]), list(records[max(0, start - CONTEXT_MESSAGES) : start]))

    start = turns = chars = 0
    for place, record in enumerate(records):
        opens_turn = record.role == "user" and not (place > start and records[place - 1].role == "user")
        is_full = place - start >= MAX_MESSAGES or chars + read_length(record) > BATCH_CHARS
        if place > start and (is_full or (opens_turn and turns >= TURNS) or record.seq in covered):
            yield batch(start, place)
            start, turns, chars = place, 0, 0
        if record.seq in covered:
            start = place + 1
        else:
            turns, chars = turns + opens_turn, chars + read_length(record)
    if start < len(records):
        last = batch(start, len(records))
        yield last._replace(turns_missing=TURNS - turns, due_at=due_at) if turns < TURNS else last
