"""Notes as they are stored: one row for each call of the model, with every message that the row could hold."""

from __future__ import annotations

import bisect
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from uuid import uuid4

from conversational.backends.base import Backend
from conversational.records import Record, Session

# For each session, ranges of `seq`s, both ends included.
Ranges = dict[str, list[tuple[int, int]]]


@dataclass
class StoredNote:
    """`sources` are `seq`s of its row's session, and `replaces` are the ids of notes on the same matter."""

    id: str
    kind: str
    text: str
    sources: list[int]
    replaces: list[str] = field(default_factory=list)
    # Its float16 vector in base64, if it has one.
    vector: str = ""


@dataclass
class Row:
    """One batch of a session's messages, and what was noted from it.

    While the model is at work, the row has no notes and is a claim, which its worker renews. A row that `covers`
    nothing marks a note that the user has erased, and its one note, which has no text, says what not to derive again.
    """

    id: str
    session_id: str
    covers: list[int]
    # The row goes when any of these messages does.
    depends_on: Ranges
    notes: list[StoredNote] = field(default_factory=list)
    noted_at: float = 0.0
    # The id of the space that its notes' vectors are in.
    space: str = ""
    # Who is working on it, and until when.
    worker: str = ""
    expires: float = 0.0

    def dumps(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if key not in ("id", "session_id")})

    @classmethod
    def loads(cls, session_id: str, row_id: str, body: str) -> Row:
        """One that cannot be read depends on everything, so the next erasure takes it, and covers nothing."""
        try:
            fields = json.loads(body)
            return cls(row_id, session_id, **{**fields, "notes": [StoredNote(**note) for note in fields["notes"]]})
        except (ValueError, TypeError, KeyError):
            return cls(row_id, session_id, [], {})

    def could_hold(self, seqs: Mapping[str, list[int]]) -> bool:
        """Whether it depends on any of these sessions' `seq`s, which are sorted."""
        for session_id, ranges in self.depends_on.items():
            erased = seqs.get(session_id, [])
            if any(bisect.bisect_left(erased, first) < bisect.bisect_right(erased, last) for first, last in ranges):
                return True
        return not self.depends_on


def ranges_of(session: Sequence[Record], seqs: Collection[int]) -> Ranges:
    """The runs of a session's records that have these `seq`s."""
    runs = [list(run) for is_in, run in groupby(session, lambda record: record.seq in seqs) if is_in]
    return {session[0].session_id: [(run[0].seq, run[-1].seq) for run in runs]}


def merged(parts: Iterable[Ranges]) -> Ranges:
    """The union, with overlapping ranges joined."""
    everything: Ranges = {}
    for part in parts:
        for session_id, ranges in part.items():
            everything.setdefault(session_id, []).extend((first, last) for first, last in ranges)
    for session_id, ranges in everything.items():
        joined: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if joined and first <= joined[-1][1] + 1:
                first, last = joined[-1][0], max(last, joined.pop()[1])
            joined.append((first, last))
        everything[session_id] = joined
    return everything


def read_rows(log: Backend, session_id: str) -> list[Row]:
    return [Row.loads(session_id, row_id, body) for row_id, body in log.read_notes(session_id).items()]


def erase_notes(log: Backend, user_id: str | None, erased: Mapping[str, Collection[int]]) -> bool:
    """Delete each row, finished or claimed, that could hold any of these messages, and return whether there was any.

    Call it in the transaction that erases them.
    """
    found = False
    seqs = {session_id: sorted(numbers) for session_id, numbers in erased.items()}
    sessions = log.sessions(user_id=user_id) if user_id else [s for name in seqs for s in log.sessions(session_id=name)]
    for session in sessions:
        for row in read_rows(log, session.session_id) if session.note_writes else ():
            if row.could_hold(seqs):
                log.write_note(session.session_id, row.id, None)
                found = True
    return found


def erase_note(log: Backend, sessions: Sequence[Session], note_id: str) -> int:
    """Delete one note, and leave a mark so that it is not derived again. A summary takes its earlier drafts along."""
    for session in sessions:
        rows = read_rows(log, session.session_id) if session.note_writes else []
        if not (note := next((note for row in rows for note in row.notes if note.id == note_id and note.text), None)):
            continue
        for row in rows:
            drafts = [old for old in row.notes if old.kind == "summary" and set(old.sources) <= set(note.sources)]
            going = [note] if note.kind == "fact" else drafts
            if (kept := [old for old in row.notes if old not in going or not old.text]) != row.notes:
                row.notes = kept
                log.write_note(row.session_id, row.id, row.dumps())
        ranges = {session.session_id: [(seq, seq) for seq in note.sources]}
        mark = Row(
            uuid4().hex, session.session_id, [], merged([ranges]), [StoredNote(note.id, note.kind, "", note.sources)]
        )
        log.write_note(mark.session_id, mark.id, mark.dumps())
        # A call that is under way may have been shown it.
        for other in sessions:
            for claim in read_rows(log, other.session_id) if other.note_writes else ():
                if claim.worker:
                    log.write_note(claim.session_id, claim.id, None)
        return 1
    return 0
