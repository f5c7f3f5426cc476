"""Vector search. An index is derived from the log, and holds vectors and numbers, never text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from conversational.backends import Backend, scheme_of
from conversational.backends.sqlite import SQLiteBackend
from conversational.errors import InvalidInputError
from conversational.indexes.base import Index
from conversational.indexes.chroma import ChromaIndex

if TYPE_CHECKING:
    from conversational.backends.postgres import PostgresBackend


def check_index(choice: Any) -> None:
    if isinstance(choice, str):
        known = choice.lower() in ("exact", "chroma", "pgvector") or scheme_of(choice) in ("http", "https")
    else:
        known = hasattr(choice, "get_or_create_collection")
    if not known:
        raise InvalidInputError(
            "index must be 'exact', 'chroma', 'pgvector', a Chroma server's URL or a Chroma client."
        )


def open_index(choice: Any, backend: Backend, in_process: bool) -> Index | None:
    """None stands for exact search, which each scope does for itself."""
    name = choice.lower() if isinstance(choice, str) else None
    if name == "exact":
        return None
    if name == "pgvector":
        if not hasattr(backend, "pool"):
            raise InvalidInputError("index='pgvector' needs a postgresql:// location. Use one, or index='exact'.")
        from conversational.indexes.pgvector import PgvectorIndex

        postgres: PostgresBackend = backend  # type: ignore[assignment]
        return PgvectorIndex(postgres.pool)
    if name != "chroma":
        return ChromaIndex(choice)
    if isinstance(backend, SQLiteBackend):
        return ChromaIndex(backend.path.with_name(f"{backend.path.name}.chroma"))
    if in_process:
        return ChromaIndex(None)
    raise InvalidInputError(
        "index='chroma' lives beside a SQLite file. With this location, pass a Chroma URL or client."
    )
