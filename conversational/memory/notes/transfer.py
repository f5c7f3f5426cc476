"""Notes in a dump. There they name messages by their ids, since a `seq` means nothing in another memory."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from conversational.backends.store import Store
from conversational.memory.notes.rows import Row, StoredNote, read_rows
from conversational.records import Session
from conversational.transcripts.dump_format import NotesEntry

logger = logging.getLogger("conversational")


def export_notes(log: Store, sessions: Sequence[Session]) -> Iterator[NotesEntry]:
    """A row that depends on a session which is not among these is left out: it could hold that session's words."""
    noted = [session.session_id for session in sessions if session.note_writes]
    ids = {name: {record.seq: record.id for record in log.read(name)} for name in noted}
    for name in noted:
        for row in sorted(read_rows(log, name), key=lambda row: (row.covers, row.id)):
            if row.worker or not row.depends_on:
                continue
            try:
                yield NotesEntry(name, row.id, **_translated(asdict(row), name, ids))
            except KeyError:
                continue


def import_notes(log: Store, entries: Sequence[NotesEntry], owners: Mapping[str, str | None]) -> None:
    """`owners` has each destination session. A row is left out if its messages are missing, or noted already.

    Pass only rows whose sessions have just been imported as the file has them: an edit must not be undone by a note.
    """
    if entries and not log.keeps_notes:
        logger.warning("%s keeps no notes, so those in the file are left out.", log)
        return
    for owner in {owners[entry.session_id] for entry in entries}:
        own = [entry for entry in entries if owners[entry.session_id] == owner]
        with log.transaction(owner, None):
            names = {name for entry in own for name in entry.depends_on if name in owners and owners[name] == owner}
            seqs = {name: {record.id: record.seq for record in log.read(name)} for name in names}
            covered = {seq for name in names for row in read_rows(log, name) for seq in row.covers}
            for entry in own:
                try:
                    fields = _translated(entry._asdict(), entry.session_id, seqs)
                except KeyError:
                    continue
                fields["notes"] = [StoredNote(**note) for note in fields["notes"]]
                if covered.isdisjoint(fields["covers"]):
                    log.write_note(entry.session_id, entry.id, Row(entry.id, entry.session_id, **fields).dumps())


def _translated(row: Mapping[str, Any], session_id: str, names: Mapping[str, Mapping[Any, Any]]) -> dict[str, Any]:
    """A row's fields, with each message named in the other way. Raises `KeyError` if one is unknown."""
    own = names[session_id]
    return {
        "covers": [own[message] for message in row["covers"]],
        "depends_on": {
            name: [(names[name][first], names[name][last]) for first, last in ranges]
            for name, ranges in row["depends_on"].items()
        },
        "notes": [
            {name: note[name] for name in ("id", "kind", "text", "replaces")}
            | {"sources": [own[message] for message in note["sources"]]}
            for note in row["notes"]
        ],
    }
