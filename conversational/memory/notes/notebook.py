"""One scope's notes, read from their rows: which are in view, and what has become of each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conversational.backends.store import Store
from conversational.clock import at_offset
from conversational.memory.keys import ScopeKey
from conversational.memory.notes.rows import SAME, Noted, Row, StoredNote, Tombstone, read_rows
from conversational.messages import annotations_of
from conversational.recall.branches import Lineage
from conversational.records import Note, Source


@dataclass(frozen=True)
class Entry:
    """A note with its row. It dates from the last of its sources."""

    note: StoredNote
    row: Noted
    at: float


class Fate(NamedTuple):
    """The later note that has taken an entry's place, by its position, and how the two relate."""

    successor: int
    how: str


class Notebook:
    """`times` has the time of each of the scope's messages by its `seq`. A note that cites any other is left out."""

    def __init__(self, rows: Iterable[Row], times: Mapping[int, float]) -> None:
        rows = list(rows)
        self.tombstones = [row for row in rows if isinstance(row, Tombstone)]
        entries = [
            Entry(note, row, times[max(note.sources)])
            for row in rows
            if isinstance(row, Noted)
            for note in row.notes
            if note.sources and all(seq in times for seq in note.sources)
        ]
        self.entries = sorted(entries, key=lambda entry: (entry.at, max(entry.note.sources)))

    def fates(self, excluded: Mapping[str, Sequence[int]], until: float = math.inf) -> dict[int, Fate | None]:
        """By position, the entries that were noted by then, and that could hold none of the `excluded` messages.

        One that is current has None. Repeats are one fact, so what replaces any of them replaces those before it.
        """
        places = {
            entry.note.id: place
            for place, entry in enumerate(self.entries)
            if entry.row.noted_at <= until and not entry.row.could_hold(excluded)
        }
        links = [
            (min(place, places[name]), max(place, places[name]), how)
            for place in places.values()
            for name, how in self.entries[place].note.links.items()
            if name in places and places[name] != place
        ]
        fates: dict[int, Fate | None] = dict.fromkeys(places.values())
        for older, newer, how in sorted(links, key=lambda link: (link[1], link[2] == SAME)):
            while (fate := fates[older]) and fate.how == SAME and fate.successor < newer:
                older = fate.successor
            fates[older] = fates[older] or Fate(newer, how)
        return fates


def latest_saying(fates: Mapping[int, Fate | None], place: int) -> int:
    """The last repeat of a note, which stands for them all."""
    while (fate := fates[place]) and fate.how == SAME:
        place = fate.successor
    return place


def listed(log: Store, key: ScopeKey, oldest: float, *, replaced: bool) -> list[Note]:
    """Repeats are listed once, with all their sources."""
    sessions = [s.session_id for s in log.sessions(session_id=key.session_id, user_id=key.user_id) if s.note_writes]
    records = {record.seq: record for name in sessions for record in log.read(name)}
    excluded: dict[str, list[int]] = {}
    for seq in sorted(Lineage(records.values()).abandoned() | {r.seq for r in records.values() if r.at < oldest}):
        excluded.setdefault(records[seq].session_id, []).append(seq)
    notebook = Notebook(
        (row for name in sessions for row in read_rows(log, name)), {seq: r.at for seq, r in records.items()}
    )
    fates, sources = notebook.fates(excluded), dict[int, list[int]]()
    for place in fates:
        sources.setdefault(latest_saying(fates, place), []).extend(notebook.entries[place].note.sources)
    notes = []
    for place, seqs in sorted(sources.items()):
        note, fate, last = notebook.entries[place].note, fates[place], records[seqs[-1]]
        if fate is None or (replaced and note.kind == "fact"):
            cited = [Source(records[seq].session_id, records[seq].id) for seq in dict.fromkeys(seqs)]
            successor = notebook.entries[latest_saying(fates, fate.successor)].note.id if fate else None
            notes.append(
                Note(note.id, note.kind, note.text, at_offset(last.at, annotations_of(last).offset), cited, successor)
            )
    return notes
