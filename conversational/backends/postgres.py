"""The log in PostgreSQL, for many workers on many hosts."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import LiteralString

from conversational.backends.postgres_migration import migrate
from conversational.backends.postgres_pool import Pool
from conversational.backends.store import LedgerChanges, Places, Revision, Store, as_changes, as_session
from conversational.records import Pin, Record, Session

_USER_LOCKS, _SESSION_LOCKS = 1129270871, 1129270872
# A page of a user's messages lies in the sessions that reach past it, and in as many of the next as it has messages.
_SESSIONS_OF_A_PAGE = """user_id = %(user)s AND updated_at >= coalesce((
    SELECT updated_at FROM conversational_sessions WHERE user_id = %(user)s AND updated_at < %(at)s::float8
    ORDER BY updated_at DESC LIMIT 1 OFFSET %(count)s - 1), 0)"""


class PostgresBackend(Store):
    def __init__(self, url: str, *, create: bool = True) -> None:
        self.pool = Pool(url)
        migrate(self.pool, create=create)

    def __str__(self) -> str:
        return self.pool.name

    def append(self, session_id: str, user_id: str | None, records: Sequence[Record]) -> list[Record]:
        with self.pool.transaction() as db:
            # This locks the session's row, so its seqs rise in the order of the commits.
            [(owner,)] = db.execute(
                """INSERT INTO conversational_sessions AS s (session_id, user_id) VALUES (%s, %s)
                   ON CONFLICT (session_id) DO UPDATE SET user_id = coalesce(s.user_id, excluded.user_id)
                   RETURNING user_id""",
                (session_id, user_id),
            )
            self.check_owner(owner, user_id)
            if not records:
                return []
            columns = [list(column) for column in zip(*records, strict=True)][2:]
            rows = db.execute(
                """WITH added AS (
                       INSERT INTO conversational_messages
                           (session_id, id, turn_id, at, role, name, text, extra, branch)
                       SELECT %s, * FROM unnest(%b::text[], %b::text[], %b::float8[], %b::text[], %b::text[],
                                                %b::text[], %b::text[], %b::text[])
                       ON CONFLICT DO NOTHING RETURNING id, seq, at),
                   counted AS (
                       UPDATE conversational_sessions SET messages = messages + (SELECT count(*) FROM added),
                           updated_at = greatest(updated_at, (SELECT max(at) FROM added)),
                           last_seq = greatest(last_seq, (SELECT max(seq) FROM added))
                       WHERE session_id = %s)
                   SELECT id, seq FROM added""",
                (session_id, *columns, session_id),
            )
            seqs = dict(rows.fetchall())
            return [record._replace(seq=seqs[record.id]) for record in records if record.id in seqs]

    def read(self, session_id: str, after: int = 0) -> list[Record]:
        return self._records("session_id = %s AND seq > %s ORDER BY seq", (session_id, after))

    def ends(self, session_id: str, count: int, *, latest: bool) -> list[Record]:
        # By a range of the index on both columns. With "=", the planner may walk all sessions' `seq`s instead.
        order: LiteralString = "session_id DESC, seq DESC" if latest else "session_id, seq"
        where: LiteralString = f"session_id >= %s AND session_id <= %s ORDER BY {order} LIMIT %s"
        return sorted(self._records(where, (session_id, session_id, count)))

    def fetch(self, places: Places) -> list[Record]:
        return self._records("seq = ANY(%s::bigint[])", (_seqs(places),))

    def find(self, session_id: str, ids: Collection[str]) -> list[Record]:
        where: LiteralString = "session_id = %s AND md5(id) = ANY(ARRAY(SELECT md5(unnest(%s::text[]))))"
        return self._records(where, (session_id, list(ids)))

    def newest(self, session_id: str | None, user_id: str | None, below: tuple[float, int], count: int) -> list[Record]:
        sessions: LiteralString = "session_id = %(session)s" if session_id else _SESSIONS_OF_A_PAGE
        query: LiteralString = f"""
            SELECT m.* FROM (SELECT session_id FROM conversational_sessions WHERE {sessions}) AS s, LATERAL (
                SELECT * FROM conversational_messages WHERE session_id = s.session_id
                    AND (at, seq) < (%(at)s::float8, %(seq)s::bigint) ORDER BY at DESC, seq DESC LIMIT %(count)s) AS m
            ORDER BY at DESC, seq DESC LIMIT %(count)s"""
        values = {"session": session_id, "user": user_id, "at": below[0], "seq": below[1], "count": count}
        return [Record(*row) for row in self.pool.rows(query, values)]

    def older(self, before: float, count: int, session_id: str | None = None) -> list[Record]:
        if session_id:
            return self._records("session_id = %s AND at < %s ORDER BY at LIMIT %s", (session_id, before, count))
        return self._records("at < %s ORDER BY at LIMIT %s", (before, count))

    def _records(self, where: LiteralString, values: Sequence[object]) -> list[Record]:
        return [Record(*row) for row in self.pool.rows(f"SELECT * FROM conversational_messages WHERE {where}", values)]

    def delete(self, targets: Mapping[str, Collection[int] | None]) -> int:
        deleted = 0
        with self.pool.transaction() as db:
            for session_id in sorted(targets):  # One order for all, or two callers could deadlock.
                seqs = targets[session_id]
                given = {"id": session_id, "seqs": list(seqs or ())}
                db.execute("SELECT 1 FROM conversational_sessions WHERE session_id = %(id)s FOR UPDATE", given)
                if seqs is None:
                    query = "DELETE FROM conversational_sessions WHERE session_id = %(id)s RETURNING messages"
                    deleted += sum(count for (count,) in db.execute(query, given))
                    continue
                query = "DELETE FROM conversational_messages WHERE session_id = %(id)s AND seq = ANY(%(seqs)s)"
                deleted += (count := db.execute(query, given).rowcount)
                db.execute(
                    """UPDATE conversational_sessions SET messages = messages - %(count)s, (updated_at, last_seq) = (
                           SELECT coalesce(max(at), 0), coalesce(max(seq), 0)
                           FROM conversational_messages WHERE session_id = %(id)s)
                       WHERE session_id = %(id)s""",
                    {"id": session_id, "count": count},
                )
        return deleted

    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        query: LiteralString = "SELECT * FROM conversational_sessions WHERE true"
        values = []
        if session_id is not None:
            query += " AND session_id = %s"
            values.append(session_id)
        if user_id is not None:
            query += " AND user_id = %s"
            values.append(user_id)
        return [as_session(*row[:7]) for row in self.pool.rows(query, values)]

    @contextmanager
    def transaction(self, user_id: str | None, session_id: str | None, *, durable: bool = True) -> Iterator[None]:
        """The user is locked before the session, and both before any row, so that no two callers can deadlock."""
        with self.pool.transaction() as db:
            db.execute(
                "SELECT pg_advisory_xact_lock(%s, hashtext(%s)), pg_advisory_xact_lock(%s, hashtext(%s))",
                (_USER_LOCKS, user_id, _SESSION_LOCKS, session_id),
            )
            yield

    def changes(self, user_id: str, after: int) -> tuple[Revision | None, list[Session]]:
        query = """SELECT u.epoch, u.revision, s.* FROM conversational_users AS u
                   LEFT JOIN conversational_sessions AS s ON s.user_id = u.user_id AND s.revision > %s
                   WHERE u.user_id = %s"""
        return as_changes(self.pool.rows(query, (after, user_id)))

    def replace_record(self, record: Record) -> None:
        with self.pool.transaction() as db:
            db.execute(
                "UPDATE conversational_sessions SET edits = edits + 1 WHERE session_id = %s", (record.session_id,)
            )
            # Deleting the row takes its vectors along, also those of a pgvector index.
            key = (record.session_id, record.seq)
            if db.execute("DELETE FROM conversational_messages WHERE session_id = %s AND seq = %s", key).rowcount:
                db.execute(
                    """INSERT INTO conversational_messages OVERRIDING SYSTEM VALUE
                       VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s)""",
                    record,
                )

    def read_notes(self, session_id: str) -> dict[str, str]:
        return dict(self.pool.rows("SELECT id, body FROM conversational_notes WHERE session_id = %s", (session_id,)))

    def write_note(self, session_id: str, note_id: str, body: str | None) -> None:
        count = "UPDATE conversational_sessions SET note_writes = note_writes + 1 WHERE session_id = %s"
        with self.pool.transaction() as db:
            if db.execute(count, (session_id,)).rowcount:
                db.execute("DELETE FROM conversational_notes WHERE session_id = %s AND id = %s", (session_id, note_id))
                if body is not None:
                    db.execute("INSERT INTO conversational_notes VALUES (%s, %s, %s)", (session_id, note_id, body))

    @contextmanager
    def holding(self, places: Places) -> Iterator[list[Record]]:
        with self.pool.transaction():
            yield self._records("seq = ANY(%s::bigint[]) ORDER BY seq FOR KEY SHARE SKIP LOCKED", (_seqs(places),))

    def read_ledger(self, scopes: Collection[str]) -> list[tuple[str, str, str]]:
        return self.pool.rows("SELECT * FROM conversational_ledger WHERE scope = ANY(%s)", (list(scopes),))

    def write_ledger(self, changes: LedgerChanges) -> None:
        with self.pool.transaction() as db:
            for place in sorted(changes):  # One order for all, or two callers could deadlock.
                if changes[place] is None:
                    db.execute("DELETE FROM conversational_ledger WHERE scope = %s AND key = %s", place)
                else:
                    db.execute(
                        """INSERT INTO conversational_ledger VALUES (%s, %s, %s)
                           ON CONFLICT (scope, key) DO UPDATE SET value = excluded.value""",
                        (*place, changes[place]),
                    )

    def delete_pins(self, user_id: str) -> None:
        self.pool.rows("DELETE FROM conversational_pins WHERE user_id = %s", (user_id,))

    def pins(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Pin]:
        if session_id is user_id is None:
            rows = self.pool.rows("SELECT * FROM conversational_pins")
        else:
            query = "SELECT * FROM conversational_pins WHERE session_id = %s OR user_id = %s"
            rows = self.pool.rows(query, (session_id, user_id))
        return [Pin(*row) for row in rows]

    def set_pin(self, key: str, text: str | None, *, session_id: str | None = None, user_id: str | None = None) -> None:
        scope: LiteralString = "session_id" if session_id is not None else "user_id"
        if text is None:
            self.pool.rows(
                f"DELETE FROM conversational_pins WHERE {scope} = %s AND key = %s", (session_id or user_id, key)
            )
        else:
            self.pool.rows(
                f"""INSERT INTO conversational_pins VALUES (%s, %s, %s, %s)
                    ON CONFLICT ({scope}, md5(key)) DO UPDATE SET text = excluded.text""",
                (key, text, session_id, user_id),
            )

    def read_vectors(self, space: str, seqs: Sequence[int]) -> dict[int, bytes]:
        query = "SELECT seq, data FROM conversational_vectors WHERE space = %s AND seq = ANY(%s::bigint[])"
        return dict(self.pool.rows(query, (space, list(seqs))))

    def derived(self, after: Mapping[str, int], count: int, space: str) -> list[tuple[int, str, bytes | None]]:
        query = """SELECT m.seq, s.id, (SELECT data FROM conversational_vectors WHERE seq = m.seq AND space = %s)
                   FROM unnest(%b::text[], %b::bigint[]) AS s (id, after), LATERAL (
                       SELECT seq FROM conversational_messages
                       WHERE (session_id, seq) > (s.id COLLATE "C", s.after) AND session_id <= s.id COLLATE "C"
                       ORDER BY session_id, seq LIMIT %s) AS m"""
        return sorted(self.pool.rows(query, (space, list(after), list(after.values()), count)))

    def write_vectors(self, space: str, vectors: Mapping[int, bytes]) -> None:
        # SKIP LOCKED passes over records that are being deleted; waiting for them could deadlock.
        self.pool.rows(
            """INSERT INTO conversational_vectors
               SELECT seq, %s, data FROM unnest(%s::bigint[], %b::bytea[]) AS given (seq, data)
               JOIN conversational_messages AS m USING (seq) ORDER BY seq FOR KEY SHARE OF m SKIP LOCKED
               ON CONFLICT (seq) DO UPDATE SET space = excluded.space, data = excluded.data""",
            (space, list(vectors), list(vectors.values())),
        )

    def setting(self, key: str, default: str | None = None) -> str | None:
        if default is not None:
            self.pool.rows("INSERT INTO conversational_settings VALUES (%s, %s) ON CONFLICT DO NOTHING", (key, default))
        rows = self.pool.rows("SELECT value FROM conversational_settings WHERE key = %s", (key,))
        return str(rows[0][0]) if rows else None

    def set_setting(self, key: str, value: str) -> None:
        self.pool.rows(
            """INSERT INTO conversational_settings VALUES (%s, %s)
               ON CONFLICT (key) DO UPDATE SET value = excluded.value""",
            (key, value),
        )

    def close(self) -> None:
        self.pool.close()


def _seqs(places: Places) -> list[int]:
    return [seq for seqs in places.values() for seq in seqs]
