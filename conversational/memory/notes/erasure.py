"""Erase notes: with the messages that they were made from, or one by one. Call these in the erasure's transaction."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from uuid import uuid4

from conversational.backends.store import Store
from conversational.memory.notes.rows import (
    SAME,
    Noted,
    StoredNote,
    Tombstone,
    Trimmed,
    load_row,
    ranges_of,
    read_rows,
    write_row,
)  # fmt: skip
from conversational.recall.terms import hashed, terms_in
from conversational.records import Session


def erase_notes(
    log: Store, user_id: str | None, erased: Mapping[str, Collection[int]], *, is_trim: bool
) -> dict[str, list[int]]:
    """Delete each row that could hold any of these messages. Returns the messages that are now to be noted again.

    After a trim there are none, or each turn of a full session would pay for its oldest batch again.
    """
    seqs, again = {session_id: sorted(numbers) for session_id, numbers in erased.items()}, dict[str, list[int]]()
    names = [json.dumps(session_id) for session_id in seqs]
    sessions = log.sessions(user_id=user_id) if user_id else [s for name in seqs for s in log.sessions(session_id=name)]
    for name in (session.session_id for session in sessions if session.note_writes):
        for row_id, body in log.read_notes(name).items():
            if body.endswith("}") and not any(erased_name in body for erased_name in names):
                continue
            if not (row := load_row(name, row_id, body)).could_hold(seqs):
                continue
            stays = is_trim or isinstance(row, Trimmed)
            others = set(row.covers).difference(seqs.get(name, ())) if stays else set()
            if left := sorted(record.seq for record in log.fetch({name: others})):
                write_row(log, Trimmed(row.id, name, left, ranges_of(name, left[-1:])))
            else:
                log.write_note(name, row.id, None)
                again.setdefault(name, []).extend(row.covers)
    return {} if is_trim else again


def erase_note(log: Store, sessions: Sequence[Session], note_id: str) -> int:
    """Delete a note and its repeats, and leave tombstones so that it is not derived again."""
    rows = [row for s in sessions if s.note_writes for row in read_rows(log, s.session_id) if isinstance(row, Noted)]
    notes = {note.id: note for row in rows for note in row.notes}
    if note_id not in notes:
        return 0
    going = _with_repeats(notes, note_id)
    for row in rows:
        erased = [note for note in row.notes if note.id in going]
        row.notes = [note for note in row.notes if note.id not in going]
        for note in erased:
            write_row(log, _tombstone(log, row, note))
        if erased:
            write_row(log, row)
    return 1


def _with_repeats(notes: Mapping[str, StoredNote], note_id: str) -> set[str]:
    """A summary of format 2 is linked to its earlier drafts."""
    pairs = [
        {n.id, other} for n in notes.values() for other, how in n.links.items() if how == SAME or n.kind == "summary"
    ]
    found = {note_id}
    while more := {name for pair in pairs if not found.isdisjoint(pair) for name in pair} - found:
        found |= more
    return found


def _tombstone(log: Store, row: Noted, note: StoredNote) -> Tombstone:
    said = terms_of(" ".join(record.text for record in log.fetch({row.session_id: note.sources})))
    others = [other for other in row.notes if other.kind == "fact" and not set(other.sources).isdisjoint(note.sources)]
    erased, kept = terms_of(note.text) & said, terms_of(" ".join(other.text for other in others)) & said
    terms = (sorted(erased - kept), sorted(kept - erased)) if note.kind == "fact" else ([], [])
    return Tombstone(
        uuid4().hex, row.session_id, [], ranges_of(row.session_id, note.sources), note.kind, note.sources, *terms
    )


def terms_of(text: str) -> set[int]:
    return set(hashed(terms_in(text)))
