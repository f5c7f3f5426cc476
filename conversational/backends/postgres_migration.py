"""Create or upgrade a PostgreSQL memory's tables, in the right schema, without holding up those who use them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from psycopg import errors, sql

from conversational.backends.postgres_pool import Connection, Pool
from conversational.backends.postgres_schema import MIGRATIONS
from conversational.backends.store import check_format, nothing_at
from conversational.errors import StorageError

logger = logging.getLogger("conversational")

# A statement that waits for a table's lock makes all later ones wait behind it. So it waits briefly, and tries again.
_LOCK_TIMEOUT = "200ms"
_PAUSE_SECONDS = 0.3
PATIENCE_SECONDS = 30.0
# Indexing a large table takes longer than any ordinary statement may.
_STATEMENT_SECONDS = 600.0
_SCHEMA_LOCK = 1129270870


def migrate(pool: Pool, *, create: bool) -> None:
    """A database that is up to date is only read, so opening it takes no lock and no right to create."""
    with pool.direct() as db:
        found = _format(db, pool)
        hint = _memory_in_public(db, pool, is_new=not found)
    if not found and not create:
        raise StorageError(f"{nothing_at(pool.name)} {hint}".strip())
    if hint:
        logger.warning("%s", hint)
    if found < len(MIGRATIONS):
        change_tables(pool, lambda db: _upgrade(db, pool))


def change_tables(pool: Pool, change: Callable[[Connection], None]) -> None:
    """Run `change` in one transaction, one worker at a time. New tables get the grants of the table of messages."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with pool.direct() as db:
            db.answer_seconds = _STATEMENT_SECONDS
            try:
                db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                db.execute("SELECT set_config('lock_timeout', %s, true)", (_LOCK_TIMEOUT,))
                db.execute("SELECT pg_advisory_xact_lock(%s)", (_SCHEMA_LOCK,))
                change(db)
                _copy_grants(db)
                return
            except (errors.LockNotAvailable, errors.DeadlockDetected):
                db.rollback()
        if time.monotonic() > deadline:
            raise StorageError(
                f"Cannot change the tables of {pool.name}: a long transaction, such as pg_dump's or another worker's "
                "upgrade, is using them. Nothing was changed. Try again when it has ended."
            )
        time.sleep(_PAUSE_SECONDS)


def has_table(db: Connection, table: str, schema: str | None) -> bool:
    """By the schema's name if there is one, since `current_schema()` passes over one that does not exist."""
    query = "SELECT 1 FROM pg_tables WHERE tablename = %s AND schemaname = coalesce(%s, current_schema())"
    return db.execute(query, (table, schema)).fetchone() is not None


def _format(db: Connection, pool: Pool) -> int:
    if not has_table(db, "conversational_settings", pool.schema):
        return 0
    _check_schema(db, pool)
    [(version,)] = db.execute("SELECT value FROM conversational_settings WHERE key = 'format'")
    check_format(int(version), MIGRATIONS, pool.name)
    return int(version)


def _check_schema(db: Connection, pool: Pool) -> None:
    if pool.schema and db.execute("SELECT current_schema()").fetchone() != (pool.schema,):
        raise StorageError(
            f"Cannot use the schema {pool.schema!r} of {pool.name}. Grant the role USAGE on it. Behind a pooler that "
            "ignores a URL's options, set the role's search_path to it."
        )


def _memory_in_public(db: Connection, pool: Pool, *, is_new: bool) -> str:
    """Earlier releases used `public` in the place of a new schema. This says so while that schema is empty."""
    if not pool.schema or not has_table(db, "conversational_settings", "public"):
        return ""
    if not is_new and db.execute("SELECT 1 FROM conversational_sessions LIMIT 1").fetchone():
        return ""
    return (
        f"The schema {pool.schema!r} holds no messages, and 'public' has a memory. If an earlier release used this "
        "URL, its messages are in 'public': open the URL without schema=, and move them with dump and load."
    )


def _upgrade(db: Connection, pool: Pool) -> None:
    found = _format(db, pool)
    try:
        # IF NOT EXISTS would need the right to create schemas even for one that is there.
        if pool.schema and not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", (pool.schema,)).fetchone():
            db.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(pool.schema)))
        _check_schema(db, pool)
        for number, migration in enumerate(MIGRATIONS[found:], found + 1):
            db.execute(migration)
            db.execute("UPDATE conversational_settings SET value = %s WHERE key = 'format'", (str(number),))
    except errors.InsufficientPrivilege:
        if found:
            problem = f"it is in format {found}, and must be upgraded. Open it once as the role that owns its tables"
        else:
            problem = f"the role may not create the schema {pool.schema or 'public'!r}, or tables in it. Grant it that"
        raise StorageError(f"Cannot use {pool.name}: {problem}.") from None


def _copy_grants(db: Connection) -> None:
    """To the tables that format 1 did not have, as far as this role owns them."""
    grants = db.execute(
        """SELECT new.relname, granted.privilege_type, role.rolname
           FROM pg_class AS old, aclexplode(coalesce(old.relacl, acldefault('r', old.relowner))) AS granted
                LEFT JOIN pg_roles AS role ON role.oid = granted.grantee, pg_class AS new
           WHERE old.oid = 'conversational_messages'::regclass AND new.relnamespace = old.relnamespace
             AND new.relname = ANY(%s) AND pg_has_role(new.relowner, 'USAGE') AND granted.grantee <> new.relowner
             AND granted.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')""",
        ([f"conversational_{name}" for name in ("users", "notes", "ledger", "index")],),
    ).fetchall()
    for table, privilege, role in grants:
        grantee = sql.Identifier(role) if role else sql.SQL("PUBLIC")
        db.execute(sql.SQL("GRANT {} ON {} TO {}").format(sql.SQL(privilege), sql.Identifier(table), grantee))
