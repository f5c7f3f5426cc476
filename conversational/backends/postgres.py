"""The log in PostgreSQL, for many workers on many hosts."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import LiteralString

from conversational.backends.base import Backend, VectorStorage, check_format, nothing_at
from conversational.backends.postgres_pool import Pool
from conversational.records import Pin, Record, Session

# Whoever changes the schema holds this advisory lock, because workers often start together.
SCHEMA_LOCK: LiteralString = "SELECT pg_advisory_xact_lock(1129270870)"

# Migration N takes a database from format N - 1 to format N. A released one never changes.
MIGRATIONS: tuple[LiteralString, ...] = (
    """
    CREATE TABLE conversational_settings (key text PRIMARY KEY, value text NOT NULL);
    INSERT INTO conversational_settings VALUES ('format', '0');
    CREATE TABLE conversational_sessions (
        session_id text COLLATE "C" PRIMARY KEY, user_id text COLLATE "C", messages bigint NOT NULL DEFAULT 0,
        updated_at float8 NOT NULL DEFAULT 0, last_seq bigint NOT NULL DEFAULT 0);
    CREATE INDEX ON conversational_sessions (user_id);
    CREATE TABLE conversational_messages (
        seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        session_id text COLLATE "C" NOT NULL REFERENCES conversational_sessions ON DELETE CASCADE,
        id text NOT NULL, turn_id text NOT NULL, at float8 NOT NULL, role text NOT NULL, name text,
        text text NOT NULL, extra text NOT NULL, branch text NOT NULL);
    CREATE UNIQUE INDEX ON conversational_messages (session_id, md5(id));
    CREATE INDEX ON conversational_messages (session_id, seq);
    CREATE TABLE conversational_pins (
        key text NOT NULL, text text NOT NULL,
        session_id text COLLATE "C" REFERENCES conversational_sessions ON DELETE CASCADE, user_id text COLLATE "C");
    CREATE UNIQUE INDEX ON conversational_pins (session_id, md5(key));
    CREATE UNIQUE INDEX ON conversational_pins (user_id, md5(key));
    CREATE TABLE conversational_vectors (
        seq bigint PRIMARY KEY REFERENCES conversational_messages ON DELETE CASCADE,
        space text NOT NULL, data bytea NOT NULL);
    """,
)


class PostgresBackend(Backend, VectorStorage):
    def __init__(self, url: str, *, create: bool = True) -> None:
        self.pool = Pool(url)
        with self.pool.direct() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            db.execute(SCHEMA_LOCK)
            found = 0
            tables = "SELECT 1 FROM pg_tables WHERE tablename = %s AND schemaname = current_schema()"
            if db.execute(tables, ("conversational_settings",)).fetchone():
                found = int(
                    db.execute("SELECT value FROM conversational_settings WHERE key = 'format'").fetchall()[0][0]
                )
            elif not create:
                raise nothing_at(self.pool.name)
            check_format(found, MIGRATIONS, self.pool.name)
            for number, migration in enumerate(MIGRATIONS[found:], found + 1):
                db.execute(migration)
                db.execute("UPDATE conversational_settings SET value = %s WHERE key = 'format'", (str(number),))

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
        query = "SELECT * FROM conversational_messages WHERE session_id = %s AND seq > %s ORDER BY seq"
        return [Record(*row) for row in self.pool.rows(query, (session_id, after))]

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
                deleted += db.execute(query, given).rowcount
                db.execute(
                    """UPDATE conversational_sessions SET (messages, updated_at, last_seq) = (
                           SELECT count(*), coalesce(max(at), 0), coalesce(max(seq), 0)
                           FROM conversational_messages WHERE session_id = %(id)s)
                       WHERE session_id = %(id)s""",
                    given,
                )
        return deleted

    def sessions(self, *, session_id: str | None = None, user_id: str | None = None) -> list[Session]:
        query: LiteralString = "SELECT * FROM conversational_sessions WHERE true"
        query += " AND session_id = %s" * (session_id is not None) + " AND user_id = %s" * (user_id is not None)
        rows = self.pool.rows(query, [value for value in (session_id, user_id) if value is not None])
        return [
            Session(name, user, count, datetime.fromtimestamp(at, UTC), last) for name, user, count, at, last in rows
        ]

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
