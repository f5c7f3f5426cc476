"""pgvector, beside the log. It scans one scope's rows under a btree, which is exact and ignores other scopes' size."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence

from conversational.backends.postgres_migration import change_tables, has_table
from conversational.backends.postgres_pool import Connection, Pool
from conversational.embedders.base import Vectors
from conversational.errors import StorageError
from conversational.indexes.base import Index


class PgvectorIndex(Index):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        with pool.direct() as db:
            if has_table(db, "conversational_index", pool.schema):
                return
        try:
            change_tables(pool, self._create_table)
        except StorageError as error:
            raise StorageError(
                f"{error} index='pgvector' needs the extension: install it, "
                "and run CREATE EXTENSION vector as a superuser."
            ) from None

    def _create_table(self, db: Connection) -> None:
        if has_table(db, "conversational_index", self._pool.schema):  # Another worker was first.
            return
        # In one tenant's schema, the others would not find it.
        db.execute("CREATE EXTENSION IF NOT EXISTS vector" + (" SCHEMA public" if self._pool.schema else ""))
        db.execute(
            """CREATE TABLE conversational_index (
                   seq bigint REFERENCES conversational_messages ON DELETE CASCADE, space text, passage int,
                   session_id text COLLATE "C" NOT NULL, embedding vector NOT NULL,
                   PRIMARY KEY (seq, space, passage))"""
        )
        db.execute("CREATE INDEX ON conversational_index (session_id)")

    def held(self, space: str, session_ids: Sequence[str]) -> set[int]:
        query = "SELECT seq FROM conversational_index WHERE space = %s AND session_id = ANY(%s) AND passage = 0"
        return {seq for (seq,) in self._pool.rows(query, (space, list(session_ids)))}

    def add(self, space: str, vectors: Mapping[tuple[str, int], Vectors]) -> None:
        rows = [
            (seq, number, json.dumps(vector))
            for (_, seq), passages in vectors.items()
            for number, vector in enumerate(passages.tolist())
        ]
        self._pool.rows(
            """INSERT INTO conversational_index
               SELECT seq, %s, passage, session_id, embedding::vector
               FROM unnest(%s::bigint[], %s::int[], %b::text[]) AS given (seq, passage, embedding)
               JOIN conversational_messages AS m USING (seq) ORDER BY seq, passage FOR KEY SHARE OF m SKIP LOCKED
               ON CONFLICT (seq, space, passage) DO UPDATE SET embedding = excluded.embedding""",
            (space, *map(list, zip(*rows, strict=True))),
        )

    def remove(self, space: str, seqs: Collection[int]) -> None:
        """Rows go with their records, by the foreign key."""

    def nearest(self, space: str, session_ids: Sequence[str], vector: Vectors, count: int) -> list[int]:
        rows = self._pool.rows(
            """SELECT seq FROM conversational_index WHERE space = %s AND session_id = ANY(%s)
               ORDER BY embedding <#> (SELECT %s::text::vector), seq LIMIT %s""",
            (space, list(session_ids), json.dumps(vector.tolist()), count),
        )
        return [seq for (seq,) in rows]

    def drop(self, space: str) -> None:
        batch = """DELETE FROM conversational_index WHERE ctid IN
                   (SELECT ctid FROM conversational_index WHERE space = %s LIMIT 20000) RETURNING 1"""
        while self._pool.rows(batch, (space,)):  # In batches, each well inside the time limit of a statement.
            pass
