"""Notes in a dump. There they name messages by their ids, since a `seq` means nothing in another memory."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conversational.backends.store import Store
from conversational.memory.notes.rows import Noted, Tombstone, Trimmed, ranges_of, read_rows, row_of, write_row
from conversational.memory.policy import Policy
from conversational.records import Session
from conversational.transcripts.dump_format import NotesEntry

logger = logging.getLogger("conversational")


def export_notes(log: Store, policy: Policy, sessions: Sequence[Session]) -> Iterator[NotesEntry]:
    """A row is left out if it depends on a message that is not in the dump: it could hold that message's words."""
    noted = [session.session_id for session in sessions if session.note_writes]
    ids = {name: {record.seq: record.id for record in policy.unexpired(log.read(name))} for name in noted}
    for name in noted:
        for row in sorted(read_rows(log, name), key=lambda row: (row.covers, row.id)):
            if isinstance(row, Trimmed):
                row.covers = [seq for seq in row.covers if seq in ids[name]]
            fields = {key: value for key, value in json.loads(row.dumps()).items() if key not in ("noted_at", "space")}
            for note in fields.get("notes", ()):
                del note["vector"]
            try:
                if isinstance(row, Noted | Tombstone | Trimmed):
                    yield NotesEntry(name, row.id, _translated(fields, name, ids))
            except KeyError:
                continue


def import_notes(
    log: Store,
    policy: Policy,
    entries: Sequence[NotesEntry],
    owners: Mapping[str, str | None],
    in_file: Mapping[str, Sequence[str]],
) -> None:
    """`owners` has each destination session, and `in_file` the ids of its messages in the file's order.

    A row is left out if its messages are missing, or noted already.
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
            places = {name: {message: place for place, message in enumerate(in_file.get(name, ()))} for name in names}
            for entry in own:
                try:
                    row = row_of(entry.session_id, entry.id, _translated(entry.fields, entry.session_id, seqs))
                    for name, ranges in entry.depends_on.items():  # A message that is restored has another place here.
                        spans = (in_file[name][places[name][first] : places[name][last] + 1] for first, last in ranges)
                        row.depends_on |= ranges_of(name, (seqs[name][message] for span in spans for message in span))
                except (LookupError, TypeError):
                    continue
                for note in row.notes if isinstance(row, Noted) else ():
                    note.text = policy.redacted(note.text)
                if covered.isdisjoint(row.covers):
                    write_row(log, row)


def _translated(row: Mapping[str, Any], session_id: str, names: Mapping[str, Mapping[Any, Any]]) -> dict[str, Any]:
    """A row's fields, with each message named in the other way. Raises `KeyError` if one is unknown."""
    own, fields = names[session_id], dict(row)
    for key in fields.keys() & {"covers", "sources"}:
        fields[key] = [own[message] for message in fields[key]]
    if "notes" in fields:
        fields["notes"] = [_translated(note, session_id, names) for note in fields["notes"]]
    if "depends_on" in fields:
        fields["depends_on"] = {
            name: [(names[name][first], names[name][last]) for first, last in ranges]
            for name, ranges in fields["depends_on"].items()
        }
    return fields
