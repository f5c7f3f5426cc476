"""The log in SQLite.

Text lives in `slots`, whose rows are only ever appended or overwritten at the same size. Deleting rows makes SQLite
move their neighbours between pages, and the copies left behind outlive `secure_delete`. A row that never moves has
one copy, and blanking it erases it. Blank slots are used again.
"""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from conversational.backends.base import BuiltInBackend, LedgerChanges, Revision, as_changes, as_session
from conversational.backends.sqlite_file import SQLiteFile
from conversational.records import UNREADABLE, Pin, Record, Session

logger = logging.getLogger("conversational")


class SQLiteBackend(BuiltInBackend):
    def __init__(self, location: str, *, create: bool = True) -> None:
        self._file = SQLiteFile(location, create=create)
        self.path = self._file.path

    def __str__(self) -> str:
        return str(self.path)

    def append(self, session_id: str, user_id: str | None, records: Sequence[Record]) -> list[Record]:
        with self._file.writing() as db:
            owner = db.execute("SELECT user_id FROM sessions WHERE session_id = ?", (session_id,)).fetchone()
            self.check_owner(owner and owner[0], user_id)
            stored = []
            for record in records:
                key = (session_id, record.id)
                if not db.execute("SELECT 1 FROM messages WHERE session_id = ? AND id = ?", key).fetchone():
                    slot = _fill_slot(db, [record.text, record.name, record.extra])
                    row = (*key, record.turn_id, record.at, record.role, record.branch, slot)
                    seq = db.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
                    stored.append(record._replace(seq=seq or 0))
            latest = max((record.at for record in stored), default=0)
            db.execute(
                """INSERT INTO sessions (session_id, user_id, messages, updated_at, last_seq) VALUES (?, ?, ?, ?, ?)
                   ON CONFLICT (session_id) DO UPDATE SET
                   user_id = excluded.user_id, messages = messages + excluded.messages,
                   updated_at = max(updated_at, excluded.updated_at), last_seq = max(last_seq, excluded.last_seq)""",
                (session_id, user_id, len(stored), latest, stored[-1].seq if stored else 0),
            )
            return stored

    def read(self, session_id: str, after: int = 0) -> list[Record]:
        return self._records("session_id = ? AND seq > ?", (session_id, after))

    def _records(self, where: str, values: Sequence[object]) -> list[Record]:
        query = f"""SELECT seq, session_id, id, turn_id, at, role, branch, CAST(body AS BLOB)
                    FROM messages LEFT JOIN slots USING (slot) WHERE {where} ORDER BY seq"""
        records = []
        # Row by row, because each step of the cursor lets other threads run.
        with self._file.reading() as db, closing(db.execute(query, values)) as rows:
            for seq, session_id, message_id, turn_id, at, role, branch, body in rows:
                if (fields := _parse(body, 3)) is None:
                    fields, role = ["", "", ""], UNREADABLE
                text, name, extra = fields
                records.append(Record(seq, session_id, message_id, turn_id, at, role, name, text, extra, branch))
        return records

    def delete(self, targets: Mapping[str, Collection[int] | None]) -> int:
        with self._file.writing() as db:
            return sum(_delete(db, session_id, seqs) for session_id, seqs in targets.items())

    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        given = {name: value for name, value in (("session_id", session_id), ("user_id", user_id)) if value is not None}
        where = " AND ".join(f"{name} = :{name}" for name in given) or "1"
        with self._file.reading() as db:
            # The columns that format 1 has come first, and a read-only file may have no others.
            return [as_session(*row[:7]) for row in db.execute(f"SELECT * FROM sessions WHERE {where}", given)]

    def transaction(self, user_id: str | None, session_id: str | None) -> AbstractContextManager[object]:
        return self._file.writing()

    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        if self._file.format == 1:
            return None, self.sessions(user_id=user_id)
        query = """SELECT u.epoch, u.revision, s.* FROM users AS u
                   LEFT JOIN sessions AS s ON s.user_id = u.user_id AND s.revision > ? WHERE u.user_id = ?"""
        with self._file.reading() as db:
            return as_changes(db.execute(query, (after, user_id)).fetchall())

    def replace_record(self, record: Record) -> None:
        key = (record.session_id, record.seq)
        with self._file.writing() as db:
            for (old,) in db.execute("SELECT slot FROM messages WHERE session_id = ? AND seq = ?", key).fetchall():
                _blank_slot(db, old)
                slot = _fill_slot(db, [record.text, record.name, record.extra])
                db.execute("UPDATE messages SET slot = ? WHERE seq = ?", (slot, record.seq))
                db.execute("DELETE FROM vectors WHERE seq = ?", (record.seq,))
                db.execute("UPDATE sessions SET edits = edits + 1 WHERE session_id = ?", key[:1])

    def read_notes(self, session_id: str) -> dict[str, str]:
        query = "SELECT id, CAST(body AS BLOB) FROM notes LEFT JOIN slots USING (slot) WHERE session_id = ?"
        with self._file.reading() as db:
            return {name: (_parse(body, 1) or [""])[0] for name, body in db.execute(query, (session_id,)).fetchall()}

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        key = (session_id, note_id)
        with self._file.writing() as db:
            counted = db.execute("UPDATE sessions SET note_writes = note_writes + 1 WHERE session_id = ?", key[:1])
            _delete_with_slots(db, "notes WHERE session_id = ? AND id = ?", key)
            if body is not None and counted.rowcount:
                db.execute("INSERT INTO notes VALUES (?, ?, ?)", (*key, _fill_slot(db, [body])))

    @contextmanager
    def holding(self, records: Sequence[Record]) -> Iterator[list[Record]]:
        with self._file.writing(durable=False):
            yield self._records(f"seq IN ({_places(records)})", [record.seq for record in records])

    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        if self._file.format < 3:
            return []
        query = "SELECT * FROM ledger WHERE scope IN (SELECT value FROM json_each(?))"
        with self._file.reading() as db:
            return db.execute(query, (json.dumps(list(scopes)),)).fetchall()

    def write_ledger(self, changes: LedgerChanges) -> None:
        with self._file.writing(durable=False) as db:
            for place, value in changes.items():
                if value is None:
                    db.execute("DELETE FROM ledger WHERE scope = ? AND key = ?", place)
                else:
                    db.execute("INSERT OR REPLACE INTO ledger VALUES (?, ?, ?)", (*place, value))

    def delete_pins(self, user_id: str) -> None:
        with self._file.writing() as db:
            _delete_with_slots(db, "pins WHERE user_id = ?", (user_id,))

    def pins(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Pin]:
        with self._file.reading() as db:
            return list(self._pins(db, session_id, user_id).values())

    def _pins(self, db: sqlite3.Connection, session_id: str | None, user_id: str | None) -> dict[int, Pin]:
        query = "SELECT slot, CAST(body AS BLOB), session_id, user_id FROM pins LEFT JOIN slots USING (slot)"
        if session_id is user_id is None:
            rows = db.execute(query)
        else:
            rows = db.execute(f"{query} WHERE session_id = ? OR user_id = ?", (session_id, user_id))
        pins = {}
        for slot, body, session, user in rows.fetchall():
            if values := _parse(body, 2):
                pins[slot] = Pin(values[0], values[1], session, user)
            else:
                logger.warning("A stored pin cannot be read, and is left out. Restore a backup.")
        return pins

    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        with self._file.writing() as db:
            for slot, pin in self._pins(db, session_id, user_id).items():
                if pin.key == key:
                    _blank_slot(db, slot)
                    db.execute("DELETE FROM pins WHERE slot = ?", (slot,))
            if text is not None:
                db.execute("INSERT INTO pins VALUES (?, ?, ?)", (_fill_slot(db, [key, text]), session_id, user_id))

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        query = f"SELECT seq, data FROM vectors WHERE space = ? AND seq IN ({_places(seqs)})"
        with self._file.reading() as db:
            return dict(db.execute(query, (space, *seqs)))

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        with self._file.writing(durable=False) as db:
            db.executemany(
                "INSERT OR REPLACE INTO vectors SELECT seq, ?, ? FROM messages WHERE seq = ?",
                [(space, data, seq) for seq, data in vectors.items()],
            )

    def setting(self, key: str, default: str | None = None) -> str | None:
        if default is not None:
            with self._file.writing() as db:
                db.execute("INSERT OR IGNORE INTO settings VALUES (?, ?)", (key, default))
        with self._file.reading() as db:
            row = db.execute("SELECT value FROM settings WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def set_setting(self, key: str, value: str) -> None:
        with self._file.writing() as db:
            db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (key, value))

    def scrub(self) -> None:
        self._file.empty_wal()

    def close(self) -> None:
        self._file.close()


def _places(values: Collection[object]) -> str:
    return ",".join("?" * len(values))


def _parse(body: bytes | None, size: int) -> list[str] | None:
    """A slot's values, or None if it is damaged."""
    try:
        values = json.loads(body.decode())  # type: ignore[union-attr]
    except (ValueError, AttributeError, RecursionError):
        return None
    return values if isinstance(values, list) and len(values) == size and isinstance(values[0], str) else None


def _delete_with_slots(db: sqlite3.Connection, rows: str, values: Sequence[str]) -> None:
    """`rows` is a table and its WHERE clause."""
    for (slot,) in db.execute(f"SELECT slot FROM {rows}", values).fetchall():
        _blank_slot(db, slot)
    db.execute(f"DELETE FROM {rows}", values)


def _delete(db: sqlite3.Connection, session_id: str, seqs: Collection[int] | None) -> int:
    session = (session_id,)
    query = "SELECT seq, slot, at FROM messages WHERE session_id = ?"
    if seqs is None:
        rows = db.execute(query, session).fetchall()
    else:
        rows = [row for seq in set(seqs) for row in db.execute(f"{query} AND seq = ?", (session_id, seq))]
    for seq, slot, _ in rows:
        _blank_slot(db, slot)
        db.execute("DELETE FROM messages WHERE seq = ?", (seq,))
        db.execute("DELETE FROM vectors WHERE seq = ?", (seq,))
    if seqs is None:
        _delete_with_slots(db, "pins WHERE session_id = ?", session)
        _delete_with_slots(db, "notes WHERE session_id = ?", session)
        db.execute("DELETE FROM sessions WHERE session_id = ?", session)
    elif rows:
        db.execute(
            """UPDATE sessions SET messages = messages - :count,
               last_seq = (SELECT coalesce(max(seq), 0) FROM messages WHERE session_id = :id),
               updated_at = CASE WHEN updated_at > :at THEN updated_at
                            ELSE (SELECT coalesce(max(at), 0) FROM messages WHERE session_id = :id) END
               WHERE session_id = :id""",
            {"id": session_id, "count": len(rows), "at": max(row[2] for row in rows)},
        )
    return len(rows)


def _fill_slot(db: sqlite3.Connection, values: list[str | None]) -> int:
    body = json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode()
    # Sizes come in steps of at most an eighth, so that a blank slot soon finds a text that fits it.
    step = 1 << max(5, len(body).bit_length() - 4)
    size = -(-len(body) // step) * step
    padded = body.ljust(size).decode()
    free = db.execute("SELECT slot FROM free_slots WHERE size = ? LIMIT 1", (size,)).fetchone()
    if free is None:
        return db.execute("INSERT INTO slots VALUES (NULL, ?)", (padded,)).lastrowid or 0
    db.execute("DELETE FROM free_slots WHERE size = ? AND slot = ?", (size, free[0]))
    db.execute("UPDATE slots SET body = ? WHERE slot = ?", (padded, free[0]))
    return int(free[0])


def _blank_slot(db: sqlite3.Connection, slot: int) -> None:
    for (size,) in db.execute("SELECT length(CAST(body AS BLOB)) FROM slots WHERE slot = ?", (slot,)).fetchall():
        db.execute("UPDATE slots SET body = ? WHERE slot = ?", (" " * size, slot))
        db.execute("INSERT INTO free_slots VALUES (?, ?)", (size, slot))
