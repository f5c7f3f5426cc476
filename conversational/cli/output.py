"""Print data as a table or as JSON. Stored text never reaches the terminal as markup or escapes."""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from conversational import display
from conversational.display import printable

if TYPE_CHECKING:
    from conversational.memory.memory import Memory
    from conversational.records import Hit, Record, Session

_WIDEST_COLUMN = 40


def _json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=datetime.isoformat))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], empty: str) -> None:
    """The last column is wrapped for a terminal. Into a pipe it is not, so that grep finds whole phrases."""
    lines = [[printable(cell) for cell in row] for row in rows]
    if not lines:
        print(empty)
        return
    from rich.cells import cell_len

    lines.insert(0, list(columns))
    widths = [min(max(cell_len(line[n]) for line in lines), _WIDEST_COLUMN) for n in range(len(columns) - 1)]
    indent = sum(widths) + 2 * len(widths)
    room = max(shutil.get_terminal_size().columns - indent, 30) if sys.stdout.isatty() else None
    for *cells, last in lines:
        start = "".join(
            cell + " " * (max(width - cell_len(cell), 0) + 2) for cell, width in zip(cells, widths, strict=True)
        )
        parts = last.split("\n")
        if room:
            parts = [piece for part in parts for piece in textwrap.wrap(part, room) or [""]]
        print((start + f"\n{' ' * indent}".join(parts)).rstrip())


def sessions(found: Sequence[Session], as_json: bool) -> None:
    if as_json:
        shown = ("session_id", "user_id", "messages", "updated_at")
        return _json([{key: value for key, value in vars(session).items() if key in shown} for session in found])
    table = display.sessions_table(found)
    return _table(table.columns, table.rows, "No sessions.")


def transcript(records: Sequence[Record], pins: Mapping[str, str], as_json: bool) -> None:
    from conversational.calls import listed_text

    times = [datetime.fromtimestamp(record.at, UTC) for record in records]
    if as_json:
        return _json(
            [
                {"id": r.id, "turn_id": r.turn_id, "at": at, "role": r.role, "name": r.name, "content": listed_text(r)}
                for r, at in zip(records, times, strict=True)
            ]
        )
    rows = [["pinned", key, text] for key, text in pins.items()]
    rows += [
        [f"{at:%Y-%m-%d %H:%M}", f"{r.role} {r.name or ''}".strip(), listed_text(r)]
        for r, at in zip(records, times, strict=True)
    ]
    return _table(["time (UTC)", "speaker", "text"], rows, "No messages.")


def hits(found: Sequence[Hit], as_json: bool) -> None:
    if as_json:
        from conversational.messages import role_of

        fields = ("excerpt", "similarity", "cosine", "reason", "at", "session_id", "turn_id")
        return _json(
            [
                {"id": hit.message.id, "role": role_of(hit.message), **{name: getattr(hit, name) for name in fields}}
                for hit in found
            ]
        )
    table = display.hits_table("", found)
    rows = [[*row[:3], hit.session_id, *row[4:]] for row, hit in zip(table.rows, found, strict=True)]
    return _table(["score", "similarity", "date", "session", "speaker", "text"], rows, "Nothing related was found.")


def profile(items: Sequence[Hit], as_json: bool) -> None:
    if as_json:
        return _json(
            [
                {
                    "id": hit.message.id,
                    "kind": hit.reason,
                    "at": hit.at,
                    "session_id": hit.session_id,
                    "text": hit.excerpt,
                }
                for hit in items
            ]
        )
    rows = [[date, kind, text] for date, kind, _, text in display.profile_table("", items).rows]
    return _table(["date", "kind", "text"], rows, "Nothing lasting is known.")


def count(what: str, messages: int, as_json: bool) -> None:
    print(json.dumps({what: messages}) if as_json else f"{display.counted(messages, 'message')} {what}.")


def export(memory: Memory, session_id: str | None, user_id: str | None) -> None:
    from conversational.inputs import optional_id
    from conversational.memory.transfer import entries_of
    from conversational.transcripts.dump_format import write_entries

    ids = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
    write_entries(sys.stdout, entries_of(memory._log, memory._policy, *ids), ascii_only=True)
