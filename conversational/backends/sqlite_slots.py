"""Where SQLite keeps text, and whatever gives text away, so that it can be erased to the last byte.

The rows of `slots` are only ever appended, or overwritten at the same size. Deleting rows makes SQLite move their
neighbours between pages, and the copies left behind outlive `secure_delete`. A row that never moves has one copy, and
blanking it erases it. Blank slots are used again.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence


def packed(values: Sequence[str | None]) -> str:
    return json.dumps(values, ensure_ascii=False, separators=(",", ":"))


def unpacked(body: bytes | None, size: int) -> list[str] | None:
    """A slot's values, or None if it is damaged."""
    try:
        values = json.loads(body.decode())  # type: ignore[union-attr]
    except (ValueError, AttributeError, RecursionError):
        return None
    return values if isinstance(values, list) and len(values) == size and isinstance(values[0], str) else None


def fill_slot(db: sqlite3.Connection, content: str | bytes) -> int:
    body = content.encode() if isinstance(content, str) else content
    # Sizes come in steps of at most an eighth, so that a blank slot soon finds a text that fits it.
    step = 1 << max(5, len(body).bit_length() - 4)
    size = -(-len(body) // step) * step
    padded = body.ljust(size).decode() if isinstance(content, str) else body.ljust(size)
    free = db.execute("SELECT slot FROM free_slots WHERE size = ? LIMIT 1", (size,)).fetchone()
    if free is None:
        return db.execute("INSERT INTO slots VALUES (NULL, ?)", (padded,)).lastrowid or 0
    db.execute("DELETE FROM free_slots WHERE size = ? AND slot = ?", (size, free[0]))
    db.execute("UPDATE slots SET body = ? WHERE slot = ?", (padded, free[0]))
    return int(free[0])


def blank_slot(db: sqlite3.Connection, slot: int | None) -> None:
    for (size,) in db.execute("SELECT length(CAST(body AS BLOB)) FROM slots WHERE slot = ?", (slot,)).fetchall():
        db.execute("UPDATE slots SET body = ? WHERE slot = ?", (" " * size, slot))
        db.execute("INSERT INTO free_slots VALUES (?, ?)", (size, slot))


def delete_with_slots(db: sqlite3.Connection, rows: str, values: Sequence[object]) -> None:
    """`rows` is a table and its WHERE clause."""
    for (slot,) in db.execute(f"SELECT slot FROM {rows}", values).fetchall():
        blank_slot(db, slot)
    db.execute(f"DELETE FROM {rows}", values)
