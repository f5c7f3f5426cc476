"""One scope's notes, read from their rows: which are in view, and which of those are current."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from conversational.clock import at_offset
from conversational.memory.notes.rows import Row, StoredNote
from conversational.messages import annotations_of
from conversational.records import Note, Record, Source

# For each session, some of its `seq`s, in order.
Seqs = Mapping[str, list[int]]


@dataclass(frozen=True)
class Entry:
    """A note, with its row and the messages that it names. It dates from the last of them."""

    note: StoredNote
    row: Row
    sources: list[Record]

    @property
    def order(self) -> tuple[float, int]:
        return self.sources[-1].at, self.sources[-1].seq

    @property
    def vector(self) -> bytes:
        return base64.b64decode(self.note.vector)


class Notebook:
    """`find` gives the message that a session has under a `seq`, or None."""

    def __init__(self, rows: list[Row], find: Callable[[str, int], Record | None]) -> None:
        self.rows = rows
        entries = []
        for row in self.rows:
            for note in row.notes:
                sources = [record for seq in sorted(note.sources) if (record := find(row.session_id, seq))]
                if sources and len(sources) == len(note.sources):
                    entries.append(Entry(note, row, sources))
        # Oldest first. One with no text marks a note that the user has erased.
        self.entries = sorted((entry for entry in entries if entry.note.text), key=lambda entry: entry.order)
        self.erased = [entry for entry in entries if not entry.note.text]
        self.place_of = {entry.note.id: place for place, entry in enumerate(self.entries)}

    def rows_in_view(self, excluded: Seqs, until: float = math.inf) -> list[Row]:
        """The rows that were finished by then, and that could hold none of the `excluded` messages."""
        return [row for row in self.rows if not row.worker and row.noted_at <= until and not row.could_hold(excluded)]

    def replacements(self, rows: Collection[Row]) -> dict[int, Entry | None]:
        """For the position of each entry of these rows, the next that replaces it: of two linked, the later."""
        row_ids = {id(row) for row in rows}
        places = {entry.note.id: place for place, entry in enumerate(self.entries) if id(entry.row) in row_ids}
        successors: dict[int, int] = {}
        for place in places.values():
            for other in (places[name] for name in self.entries[place].note.replaces if name in places):
                older, newer = sorted((place, other))
                successors[older] = min(newer, successors.get(older, newer))
        return {place: self.entries[successors[place]] if place in successors else None for place in places.values()}

    def current(self, excluded: Seqs) -> list[Entry]:
        replacements = self.replacements(self.rows_in_view(excluded))
        return [self.entries[place] for place, successor in replacements.items() if successor is None]

    def listed(self, excluded: Seqs, *, replaced: bool) -> list[Note]:
        notes = []
        for place, successor in self.replacements(self.rows_in_view(excluded)).items():
            entry = self.entries[place]
            if successor is None or (replaced and entry.note.kind == "fact"):
                last, sources = entry.sources[-1], [Source(r.session_id, r.id) for r in entry.sources]
                at, successor_id = (
                    at_offset(last.at, annotations_of(last).offset),
                    successor.note.id if successor else None,
                )
                notes.append(Note(entry.note.id, entry.note.kind, entry.note.text, at, sources, successor_id))
        return notes
