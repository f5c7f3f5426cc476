"""Print data as a table or as JSON. Stored text never reaches the terminal as markup or escapes."""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from conversational import display
from conversational.display import printable

if TYPE_CHECKING:
    from conversational.memory.memory import Memory
    from conversational.records import Hit, Pin, Record, Session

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


def transcript(records: Sequence[Record], pins: Sequence[Pin], as_json: bool, *, with_sessions: bool) -> None:
    from conversational.calls import listed_text

    timed = [(record, datetime.fromtimestamp(record.at, UTC), listed_text(record)) for record in records]
    if as_json:
        fields = ("id", "turn_id", "session_id", "role", "name")
        return _json(
            [{**{name: getattr(r, name) for name in fields}, "at": at, "content": text} for r, at, text in timed]
        )
    rows = [
        [pin.session_id or "", pin.key, f"until {pin.until:%Y-%m-%d}" if pin.until else "", "pinned", pin.text]
        for pin in pins
    ]
    for record, at, text in timed:
        speaker = f"{record.role} {record.name or ''}".strip()
        rows.append([record.session_id, record.id, f"{at:%Y-%m-%d %H:%M}", speaker, text])
    first = 0 if with_sessions else 1
    return _table(
        ["session", "id", "time (UTC)", "speaker", "text"][first:], [row[first:] for row in rows], "No messages."
    )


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
    shown = [each for hit in found for each in (hit, hit.partner) if each]
    rows = [
        [*row[:3], hit.session_id, hit.message.id or "", *row[4:]] for row, hit in zip(table.rows, shown, strict=True)
    ]
    return _table(
        ["score", "similarity", "date", "session", "id", "speaker", "text"], rows, "Nothing related was found."
    )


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
    table = display.profile_table("", items)
    rows = [
        [*row[1:3], hit.session_id, hit.message.id or "", row[-1]] for row, hit in zip(table.rows, items, strict=True)
    ]
    return _table(["date", "kind", "session", "id", "text"], rows, "Nothing lasting is known.")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def count(what: str, messages: int, as_json: bool) -> None:
    print(json.dumps({what: messages}) if as_json else f"{display.counted(messages, 'message')} {what}.")


def export(memory: Memory, session_id: str | None, user_id: str | None) -> None:
    from conversational.inputs import optional_id
    from conversational.memory.transfer import entries_of
    from conversational.transcripts.dump_format import write_entries

    ids = optional_id(session_id, "session_id"), optional_id(user_id, "user_id")
    write_entries(sys.stdout, entries_of(memory._log, memory._policy, *ids), ascii_only=True)
