"""Notes as they are stored. Each row belongs to a session, and goes when any message that it `depends_on` does."""

from __future__ import annotations

import bisect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from conversational.backends.base import Backend

# For each session, ranges of `seq`s, both ends included.
Ranges = dict[str, list[tuple[int, int]]]
# How a later fact relates to an earlier one: it says the same, that is no longer so, or that was never true.
SAME, CHANGED, CORRECTED = "same", "changed", "corrected"


@dataclass
class StoredNote:
    """A "fact" or a "summary". `sources` are the `seq`s that it cites, of its row's session."""

    id: str
    kind: str
    text: str
    sources: list[int]
    # By another note's id, how the later of the two relates to the earlier.
    links: dict[str, str] = field(default_factory=dict)
    # Whether it must hold whatever is asked.
    always: bool = False
    # Its float16 vector in base64, if it has one.
    vector: str = ""


@dataclass
class Row:
    """The messages that it `covers` are not noted again. One of no other type is damaged, and depends on everything."""

    id: str
    session_id: str
    covers: list[int] = field(default_factory=list)
    depends_on: Ranges = field(default_factory=dict)

    def dumps(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if key not in ("id", "session_id")}
        return json.dumps({"type": type(self).__name__, **fields})

    def could_hold(self, seqs: Mapping[str, Sequence[int]]) -> bool:
        """Whether it depends on any of these sessions' `seq`s, which are sorted."""
        for session_id, ranges in self.depends_on.items():
            erased = seqs.get(session_id, [])
            if any(bisect.bisect_left(erased, first) < bisect.bisect_right(erased, last) for first, last in ranges):
                return True
        return type(self) is Row


@dataclass
class Noted(Row):
    """What one call wrote. It depends on exactly the messages that the model was shown."""

    notes: list[StoredNote] = field(default_factory=list)
    noted_at: float = 0.0
    # The id of the space that its notes' vectors are in.
    space: str = ""
    # Whether its facts have been compared with the user's others.
    is_linked: bool = True


@dataclass
class Claim(Row):
    """A call that is under way. Its worker renews it, and another takes over one that has expired."""

    expires: float = 0.0


@dataclass
class SetAside(Row):
    """A batch that the model always refuses. `take_notes` tries it again."""


@dataclass
class Trimmed(Row):
    """What is left of a batch whose first messages, and so its notes, have passed `max_messages` or `max_age`."""


@dataclass
class Tombstone(Row):
    """A note that the user has erased. Its hashes are of words that its sources have, so they give nothing away."""

    note_kind: str = ""
    sources: list[int] = field(default_factory=list)
    # Those that only this note had, and those that only the other facts from these sources had.
    erased_terms: list[int] = field(default_factory=list)
    kept_terms: list[int] = field(default_factory=list)

    def stands_for(self, kind: str, sources: Iterable[int], terms: set[int]) -> bool:
        """Whether a new note, or a sentence, may say what this one did. In doubt, it does."""
        is_another = len(terms.intersection(self.kept_terms)) > len(terms.intersection(self.erased_terms))
        return kind == self.note_kind and not set(sources).isdisjoint(self.sources) and not is_another


ROW_TYPES = {kind.__name__: kind for kind in (Noted, Claim, SetAside, Trimmed, Tombstone)}


def row_of(session_id: str, row_id: str, fields: dict[str, Any]) -> Row:
    """From the fields of a stored row, or of a dump's."""
    fields = fields if fields.get("type") else _from_format_2(fields)
    own = {key: value for key, value in fields.items() if key != "type"}
    if "notes" in own:
        own["notes"] = [StoredNote(**note) for note in own["notes"]]
    return ROW_TYPES[fields["type"]](row_id, session_id, **own)


def load_row(session_id: str, row_id: str, body: str) -> Row:
    try:
        return row_of(session_id, row_id, json.loads(body))
    except (ValueError, TypeError, LookupError, AttributeError):
        return Row(row_id, session_id)


def _from_format_2(fields: Mapping[str, Any]) -> dict[str, Any]:
    """It had one kind of row, whose notes may draw on other sessions."""
    shared = {"covers": fields["covers"], "depends_on": fields["depends_on"]}
    if fields.get("worker"):
        return {"type": "Claim", **shared, "expires": fields["expires"]}
    if not fields["covers"]:
        return {
            "type": "Tombstone",
            **shared,
            "note_kind": fields["notes"][0]["kind"],
            "sources": fields["notes"][0]["sources"],
        }
    notes = [
        {key: value for key, value in note.items() if key != "replaces"}
        | {"links": dict.fromkeys(note["replaces"], CHANGED)}
        for note in fields["notes"]
    ]
    return {
        "type": "Noted",
        **shared,
        "notes": notes,
        **{key: fields[key] for key in ("noted_at", "space") if key in fields},
    }


def read_rows(log: Backend, session_id: str) -> list[Row]:
    return [load_row(session_id, row_id, body) for row_id, body in log.read_notes(session_id).items()]


def write_row(log: Backend, row: Row) -> None:
    log.write_note(row.session_id, row.id, row.dumps())


def ranges_of(session_id: str, seqs: Iterable[int]) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for seq in sorted(seqs):
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == seq - 1 else seq, seq))
    return {session_id: ranges}
