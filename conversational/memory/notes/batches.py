"""Which messages are still to be noted, cut into the batches that the model gets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from conversational.clock import SITTING_GAP_SECONDS
from conversational.memory.notes.transcript import Transcript
from conversational.messages import annotations_of
from conversational.records import Record

TURNS = 10
MAX_MESSAGES = 40
# The most of one message that the model reads, and of one batch.
USER_CHARS, ASSISTANT_CHARS, BATCH_CHARS = 3000, 600, 16_000

_MOST_KINDS_OF_METADATA = 3


class Batch(NamedTuple):
    """Messages of one sitting. `earlier` are the `seq`s before them in it, whose summary is to be rolled forward."""

    records: list[Record]
    earlier: list[int]
    # How many more turns would fill it, and when it is due without them.
    turns_missing: int
    due_at: float


def unnoted(transcript: Transcript) -> list[Batch]:
    """Oldest first. Messages that a worker has claimed are among them, and those of abandoned branches are not."""
    abandoned = {seq for seqs in transcript.abandoned.values() for seq in seqs}
    covered = {seq for row in transcript.notebook.rows_in_view(transcript.abandoned) for seq in row.covers}
    latest = max((records[-1].at for records in transcript.sessions.values()), default=0)
    batches: list[Batch] = []
    for records in transcript.sessions.values():
        spoken = [r for r in records if r.role in ("user", "assistant") and r.text.strip() and r.seq not in abandoned]
        if all(record.seq in covered for record in spoken):
            continue
        for sitting in _sittings(spoken):
            # Two sessions may go on side by side, so a later message elsewhere ends a sitting only after a while.
            is_over = sitting[-1] is not spoken[-1] or latest - sitting[-1].at > SITTING_GAP_SECONDS / 6
            for part in _by_metadata(sitting):
                batches += _batches(part, covered, 0 if is_over else sitting[-1].at + SITTING_GAP_SECONDS)
    return sorted(batches, key=lambda batch: (batch.records[0].at, batch.records[0].seq))


def read_length(record: Record) -> int:
    return min(len(record.text), USER_CHARS if record.role == "user" else ASSISTANT_CHARS)


def _sittings(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    starts = [n for n in range(1, len(records)) if abs(records[n].at - records[n - 1].at) > SITTING_GAP_SECONDS]
    return (records[start:end] for start, end in pairwise([0, *starts, len(records)]))


def _by_metadata(sitting: Sequence[Record]) -> list[Sequence[Record]]:
    """`where` shows a note only if it shows all of its batch. But metadata that differs on every turn is no divide."""
    parts: dict[str, list[Record]] = {}
    for record in sitting:
        parts.setdefault(repr(sorted((annotations_of(record).metadata or {}).items())), []).append(record)
    return list(parts.values()) if len(parts) <= _MOST_KINDS_OF_METADATA else [sitting]


def _batches(records: Sequence[Record], covered: set[int], due_at: float) -> Iterator[Batch]:
    batch: list[Record] = []
    earlier: list[int] = []
    turns = chars = 0
    for record in records:
        opens_turn = record.role == "user" and not (batch and batch[-1].role == "user")
        is_full = len(batch) >= MAX_MESSAGES or chars + read_length(record) > BATCH_CHARS
        if batch and (is_full or (opens_turn and turns >= TURNS) or record.seq in covered):
            yield Batch(batch, earlier[:], 0, 0)
            earlier += [done.seq for done in batch]
            batch, turns, chars = [], 0, 0
        if record.seq in covered:
            earlier.append(record.seq)
        else:
            batch.append(record)
            turns, chars = turns + opens_turn, chars + read_length(record)
    if batch:
        yield Batch(batch, earlier, max(TURNS - turns, 0), due_at if turns < TURNS else 0)
