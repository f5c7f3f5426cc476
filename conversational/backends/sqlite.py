"""The log in SQLite."""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from conversational.backends.sqlite_file import SQLiteFile
from conversational.backends.sqlite_slots import blank_slot, delete_with_slots, fill_slot, packed, unpacked
from conversational.backends.store import LedgerChanges, Places, Revision, Store, as_changes, as_session
from conversational.records import UNREADABLE, Pin, Record, Session

logger = logging.getLogger("conversational")

_EACH = "(SELECT value FROM json_each(?))"
# A page of a user's messages lies in the sessions that reach past it, and in as many of the next as it has messages.
_SESSIONS_OF_A_PAGE = """SELECT session_id FROM sessions WHERE user_id = :user AND updated_at >= coalesce((
    SELECT updated_at FROM sessions WHERE user_id = :user AND updated_at < :at
    ORDER BY updated_at DESC LIMIT 1 OFFSET :count - 1), 0)"""


class SQLiteBackend(Store):
    def __init__(self, location: str, *, create: bool = True) -> None:
        self._file = SQLiteFile(location, create=create)
        self.path, self.keeps_vectors = self._file.path, not self._file.is_read_only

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
                    slot = fill_slot(db, packed([record.text, record.name, record.extra]))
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
        return self._records("session_id = ? AND seq > ? ORDER BY seq", (session_id, after))

    def ends(self, session_id: str, count: int, *, latest: bool) -> list[Record]:
        order = "DESC" if latest else "ASC"
        return sorted(self._records(f"session_id = ? ORDER BY seq {order} LIMIT ?", (session_id, count)))

    def fetch(self, places: Places) -> list[Record]:
        return self._records(f"seq IN {_EACH}", (json.dumps([seq for seqs in places.values() for seq in seqs]),))

    def find(self, session_id: str, ids: Collection[str]) -> list[Record]:
        return self._records(f"session_id = ? AND id IN {_EACH}", (session_id, json.dumps(list(ids))))

    def newest(self, session_id: str | None, user_id: str | None, below: tuple[float, int], count: int) -> list[Record]:
        sessions = "= :session" if session_id else f"IN ({_SESSIONS_OF_A_PAGE})"
        chosen = f"""SELECT seq FROM messages WHERE session_id {sessions} AND at <= :at AND (at < :at OR seq < :seq)
                     ORDER BY at DESC, seq DESC LIMIT :count"""
        values = {"session": session_id, "user": user_id, "at": below[0], "seq": below[1], "count": count}
        return self._records(f"seq IN ({chosen}) ORDER BY at DESC, seq DESC", values)

    def older(self, before: float, count: int, session_id: str | None = None) -> list[Record]:
        where = f"{'session_id = :session AND ' if session_id else ''}at < :before ORDER BY at LIMIT :count"
        return self._records(where, {"session": session_id, "before": before, "count": count})

    def _records(self, where: str, values: Sequence[object] | Mapping[str, object]) -> list[Record]:
        query = f"""SELECT seq, session_id, id, turn_id, at, role, branch, CAST(body AS BLOB)
                    FROM messages LEFT JOIN slots USING (slot) WHERE {where}"""
        records = []
        # Row by row, because each step of the cursor lets other threads run.
        with self._file.reading() as db, closing(db.execute(query, values)) as rows:
            for seq, session_id, message_id, turn_id, at, role, branch, body in rows:
                if (fields := unpacked(body, 3)) is None:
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

    def transaction(
        self, user_id: str | None, session_id: str | None, *, durable: bool = True
    ) -> AbstractContextManager[object]:
        return self._file.writing(durable=durable)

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
                blank_slot(db, old)
                slot = fill_slot(db, packed([record.text, record.name, record.extra]))
                db.execute("UPDATE messages SET slot = ? WHERE seq = ?", (slot, record.seq))
                delete_with_slots(db, "vectors WHERE seq = ?", (record.seq,))
                db.execute("UPDATE sessions SET edits = edits + 1 WHERE session_id = ?", key[:1])

    def read_notes(self, session_id: str) -> dict[str, str]:
        query = "SELECT id, CAST(body AS BLOB) FROM notes LEFT JOIN slots USING (slot) WHERE session_id = ?"
        with self._file.reading() as db:
            return {name: (unpacked(body, 1) or [""])[0] for name, body in db.execute(query, (session_id,)).fetchall()}

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        key = (session_id, note_id)
        with self._file.writing() as db:
            counted = db.execute("UPDATE sessions SET note_writes = note_writes + 1 WHERE session_id = ?", key[:1])
            delete_with_slots(db, "notes WHERE session_id = ? AND id = ?", key)
            if body is not None and counted.rowcount:
                db.execute("INSERT INTO notes VALUES (?, ?, ?)", (*key, fill_slot(db, packed([body]))))

    @contextmanager
    def holding(self, places: Places) -> Iterator[list[Record]]:
        with self._file.writing(durable=False):
            yield self.fetch(places)

    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        if self._file.format < 3:
            return []
        query = f"SELECT * FROM ledger WHERE scope IN {_EACH}"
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
            delete_with_slots(db, "pins WHERE user_id = ?", (user_id,))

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
            if values := unpacked(body, 2):
                pins[slot] = Pin(values[0], values[1], session, user)
            else:
                logger.warning("A stored pin cannot be read, and is left out. Restore a backup.")
        return pins

    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        with self._file.writing() as db:
            for slot, pin in self._pins(db, session_id, user_id).items():
                if pin.key == key:
                    blank_slot(db, slot)
                    db.execute("DELETE FROM pins WHERE slot = ?", (slot,))
            if text is not None:
                db.execute(
                    "INSERT INTO pins VALUES (?, ?, ?)", (fill_slot(db, packed([key, text])), session_id, user_id)
                )

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        tables, data = self._vectors_in_sql()
        query = f"SELECT seq, {data} FROM vectors AS v {tables} WHERE space = ? AND seq IN {_EACH}"
        with self._file.reading() as db:
            return {seq: data for seq, data in db.execute(query, (space, json.dumps(list(seqs)))) if data}

    def derived(self, after: Mapping[str, int], count: int, space: str) -> list[tuple[int, str, bytes | None]]:
        tables, data = self._vectors_in_sql()
        query = f"""SELECT m.seq, m.session_id, {data} FROM messages AS m
                    LEFT JOIN vectors AS v ON v.seq = m.seq AND v.space = ? {tables}
                    WHERE m.session_id = ? AND m.seq > ? ORDER BY m.seq LIMIT ?"""
        with self._file.reading() as db:
            return [row for place in after.items() for row in db.execute(query, (space, *place, count)).fetchall()]

    def _vectors_in_sql(self) -> tuple[str, str]:
        """What to join, and what to select. Before format 3, vectors held no words, and were not kept in slots."""
        if self._file.format < 3:
            return "", "CAST(v.data AS BLOB)"
        return "LEFT JOIN slots AS s ON s.slot = v.slot", "coalesce(substr(CAST(s.body AS BLOB), 1, v.size), v.data)"

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        with self._file.writing(durable=False) as db:
            for seq, data in vectors.items():
                if db.execute("SELECT 1 FROM messages WHERE seq = ?", (seq,)).fetchone():
                    delete_with_slots(db, "vectors WHERE seq = ?", (seq,))
                    row = seq, space, fill_slot(db, data), len(data)
                    db.execute("INSERT INTO vectors VALUES (?, ?, x'', ?, ?)", row)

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


def _delete(db: sqlite3.Connection, session_id: str, seqs: Collection[int] | None) -> int:
    session = (session_id,)
    query = "SELECT seq, slot, at FROM messages WHERE session_id = ?"
    if seqs is None:
        rows = db.execute(query, session).fetchall()
    else:
        rows = [row for seq in set(seqs) for row in db.execute(f"{query} AND seq = ?", (session_id, seq))]
    for seq, slot, _ in rows:
        blank_slot(db, slot)
        db.execute("DELETE FROM messages WHERE seq = ?", (seq,))
        delete_with_slots(db, "vectors WHERE seq = ?", (seq,))
    if seqs is None:
        delete_with_slots(db, "pins WHERE session_id = ?", session)
        delete_with_slots(db, "notes WHERE session_id = ?", session)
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
