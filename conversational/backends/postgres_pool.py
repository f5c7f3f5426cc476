"""Connections to PostgreSQL: pooled, bounded in time, and renewed after a restart."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, LiteralString, TypeVar
from urllib.parse import parse_qsl

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from conversational.concurrency import ForkAware, inherited
from conversational.errors import ConversationalError, InvalidInputError, StorageError

T = TypeVar("T")
Params = Sequence[Any] | Mapping[str, Any]

CONNECT_SECONDS = 5
ANSWER_SECONDS = 10.0
MAX_CONNECTIONS = 10
# PostgreSQL cuts a longer name short, so two could become one.
_MAX_NAME_BYTES = 63
_OTHER_CLIENTS_SETTINGS = ("pgbouncer", "schema", "connection_limit", "pool_timeout", "statement_cache_size", "supa")


class _Frozen(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A frozen server's kernel still acknowledges packets, so only a deadline on this side can notice it."""

    answer_seconds: float | None = None

    def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        seconds, started = timeout or self.answer_seconds or ANSWER_SECONDS, time.monotonic()
        try:
            return super().wait(gen, interval, seconds)
        except Exception:  # psycopg's error for the deadline has no public name.
            if time.monotonic() - started < seconds:
                raise
            self.pgconn.finish()
            raise _Frozen from None


class Pool(ForkAware):
    def __init__(self, url: str) -> None:
        self._params, self.schema = _read_url(url)
        host, port, database = (self._params.get(key, "") for key in ("host", "port", "dbname"))
        # An unescaped "@" or "/" in a password leaves part of it in these fields.
        self.name = (
            "PostgreSQL" if "@" in f"{host}{port}{database}" else f"PostgreSQL at {host}:{port or 5432}/{database}"
        )
        self._pool: ConnectionPool[Connection] | None = None
        super().__init__()

    def _start(self) -> None:
        if self._pool is not None:
            inherited.append(self._pool)
        self._pool = None
        self._opening = threading.Lock()
        # The connection of the transaction that a thread is in.
        self._current = threading.local()

    def _open(self) -> ConnectionPool[Connection]:
        with self._opening:
            if self._pool is None:
                # No prepared statements: behind a pooler, the next transaction may be on another connection.
                # Short retries: after a long outage the pool's own back-off would outlast the server's return.
                self._pool = ConnectionPool(
                    connection_class=Connection,
                    kwargs={**self._params, "autocommit": True, "prepare_threshold": None},
                    min_size=1,
                    max_size=MAX_CONNECTIONS,
                    timeout=CONNECT_SECONDS,
                    reconnect_timeout=2,
                    open=True,
                )
            return self._pool

    @contextmanager
    def direct(self) -> Iterator[Connection]:
        """A connection outside the pool, which reports at once why it cannot connect."""
        with (
            self._translated(),
            Connection.connect(psycopg.conninfo.make_conninfo(**self._params), prepare_threshold=None) as db,
        ):
            yield db

    @contextmanager
    def _connection(self, first: LiteralString, params: Params = ()) -> Iterator[psycopg.Cursor[Any]]:
        """Run a statement that is safe to repeat, passing over connections that a restart has broken."""
        if db := getattr(self._current, "db", None):
            with self._translated():
                yield db.execute(first, params or None, binary=True)
            return
        pool = self._open()
        with self._translated():
            for attempts_left in reversed(range(MAX_CONNECTIONS + 1)):
                with pool.connection() as db:
                    try:
                        cursor = db.execute(first, params or None, binary=True)
                    except psycopg.OperationalError as error:
                        if isinstance(error, _Frozen) or not db.closed or not attempts_left:
                            raise
                        continue
                    yield cursor
                    return

    def rows(self, query: LiteralString, params: Params = ()) -> list[tuple[Any, ...]]:
        """Run one statement that is safe to repeat."""
        with self._connection(query, params) as cursor:
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def transaction(self) -> Iterator[psycopg.Connection[Any]]:
        """One transaction, or part of the one that this thread is in."""
        if db := getattr(self._current, "db", None):
            with self._translated():
                yield db
            return
        # Leaving the pool's context commits, or rolls back on an error.
        with self._connection("BEGIN ISOLATION LEVEL READ COMMITTED") as cursor:
            self._current.db = cursor.connection
            try:
                yield cursor.connection
            finally:
                self._current.db = None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except ConversationalError:
            raise
        except psycopg.Error as error:
            # The server's own message can quote the failing row, so it is not passed on.
            raise StorageError(f"Cannot use {self.name}: {_explain(error)}.") from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close(timeout=1)


def _read_url(url: str) -> tuple[dict[str, Any], str | None]:
    """The connection's parameters, and its schema. Hosts hand out URLs with settings that only Prisma knows."""
    base, _, query = url.partition("?") if "://" in url else (url, "", "")
    settings = dict(parse_qsl(query))
    schema = settings.get("schema", "public")
    kept = [pair for pair in query.split("&") if pair and pair.partition("=")[0] not in _OTHER_CLIENTS_SETTINGS]
    try:
        params: dict[str, Any] = conninfo_to_dict(f"{base}?{'&'.join(kept)}" if kept else base)
    except psycopg.Error as error:
        unknown = re.search(r'invalid URI query parameter: "([A-Za-z_]{1,40})"', str(error))
        # An unescaped "?" in a password would leave part of it here.
        if unknown and "@" not in query:
            raise InvalidInputError(f"PostgreSQL has no setting {unknown[1]!r}. Remove it from the URL.") from None
        raise InvalidInputError(
            "The PostgreSQL URL cannot be read. Write postgresql://user:password@host:port/database, "
            "with special characters percent-encoded."
        ) from None
    if schema != "public":
        if not re.fullmatch(r"\w+", schema) or len(schema.encode()) > _MAX_NAME_BYTES:
            raise InvalidInputError(
                f"The URL's schema may have {_MAX_NAME_BYTES} bytes of letters, digits and underscores. Rename it."
            )
        # Extensions, such as pgvector, are in `public`.
        params["options"] = f'{params.get("options", "")} -csearch_path="{schema}",public'.strip()
    return {"connect_timeout": CONNECT_SECONDS, **params}, None if schema == "public" else schema


def _explain(error: psycopg.Error) -> str:
    if error.sqlstate:
        fixes = {"42501": ". Grant the role the rights that docs/storage.md lists", "53100": ". Free some disk space"}
        return f"it reported {type(error).__name__} (SQLSTATE {error.sqlstate}){fixes.get(error.sqlstate, '')}"
    if "authentication failed" in str(error) or "no password" in str(error):
        return "it refused the login. Check the user and the password"
    if "does not exist" in str(error):
        return "the database or the role does not exist. Create it, or correct the URL"
    if "unsupported startup parameter" in str(error):
        return "its pooler takes no schema in the URL. Remove that, and set the role's search_path instead"
    if re.search(r"support SSL|SSL (?:error|negotiation)|certificate|no encryption|SSL required", str(error)):
        return "it and the URL disagree about SSL. Check sslmode and sslrootcert against what the server offers"
    return "it is down, or did not answer in time. Check that it is running, and the host and port"
