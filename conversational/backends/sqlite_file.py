"""One SQLite file: its connections and its transactions."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath
from urllib.parse import quote

from conversational.backends.sqlite_schema import MIGRATIONS
from conversational.backends.store import check_format, nothing_at
from conversational.concurrency import ForkAware
from conversational.errors import StorageError

BUSY_SECONDS = 10.0
_APPLICATION_ID = 0x434F4E56  # "CONV"
_IDLE_CONNECTIONS = 8

_FIXES = {
    sqlite3.SQLITE_BUSY: "another connection holds its lock. End that connection's transaction, and try again",
    sqlite3.SQLITE_READONLY: "it is read-only. Make the file and its folder writable",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened. Check that it exists, and that it and its folder are writable",
    sqlite3.SQLITE_FULL: "the disk is full. Free some space",
    sqlite3.SQLITE_IOERR: "the disk refused a read or a write. Check its free space, quotas and health",
    sqlite3.SQLITE_CORRUPT: "it is corrupt. Restore a backup, or run the sqlite3 shell's .recover on a copy",
    sqlite3.SQLITE_NOTADB: "it is not a database. Choose another path; this file was not changed",
}


class SQLiteFile(ForkAware):
    """Lends connections. `format` is the latest, unless the file is read-only and so stays as it was."""

    def __init__(self, location: str, *, create: bool) -> None:
        self.path = Path(location).expanduser().absolute()
        self._closed = self._is_outdated = self.is_read_only = False
        super().__init__()
        if not create and not (self.path.exists() and self.path.stat().st_size):
            raise nothing_at(str(self.path))
        self._create()
        # SQLite keeps its journal beside the file that a link leads to.
        self._journal = Path(f"{self.path.resolve()}-wal")
        self._is_in_read_only_folder = not os.access(self._journal.parent, os.W_OK)
        try:
            self._migrate()
        except StorageError:
            self.close()
            raise

    def _start(self) -> None:
        self._idle: list[sqlite3.Connection] = []
        # SQLite's own waiting is by sleeping and polling, so this process's writers queue here instead.
        self._writer = threading.Lock()
        # The connection of the transaction that a thread is in.
        self._current = threading.local()

    def _before_fork(self) -> None:
        # A child that inherits an open connection believes that it holds the parent's locks.
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self._before_fork()

    def _create(self) -> None:
        if self.path.is_dir():
            raise StorageError(f"{self.path} is a folder. Name a file, such as {self.path / 'memory.db'}.")
        try:
            if not self.path.parent.exists():
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Only ever a new file: closing a descriptor of one in use would drop this process's locks on it.
            # SQLite gives its -wal and -shm files the same permissions.
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise StorageError(f"Cannot create {self.path}: {error.strerror}. Choose a writable path.") from error

    def _migrate(self) -> None:
        with self.reading() as db:
            self.format = self._format(db)
            if self.format and (self._is_in_read_only_folder or not os.access(self.path, os.W_OK)):
                self.is_read_only, self._is_outdated = True, self.format < len(MIGRATIONS)
                return
            _use_wal(db)
        if self.format < len(MIGRATIONS):
            with self.writing() as db:
                for migration in MIGRATIONS[self._format(db) :]:
                    for statement in migration:
                        db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            self.format = len(MIGRATIONS)

    def _format(self, db: sqlite3.Connection) -> int:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        # SQLite takes a file of one byte for an empty database.
        if application != _APPLICATION_ID and (application or version or tables or self.path.stat().st_size == 1):
            raise StorageError(f"{self.path} holds another program's data. Choose another path; it was not changed.")
        check_format(version, MIGRATIONS, str(self.path))
        return int(version)

    def _connect(self) -> sqlite3.Connection:
        # mode=rw: a file deleted meanwhile is an error, not a fresh start.
        uri = f"{file_uri(self.path)}?mode=rw"
        if self._is_in_read_only_folder and not self._journal.exists():
            # No journal can be made here, and nobody is writing. Such a connection would not notice if somebody began
            # to, so it is used once.
            uri = f"{file_uri(self.path)}?immutable=1"
        db = sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA secure_delete = ON")
            db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
        except sqlite3.Error:
            db.close()
            raise
        return db

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        if db := getattr(self._current, "db", None):
            yield db
            return
        with self._gate.passage():
            try:
                try:
                    db = self._idle.pop()
                except IndexError:
                    db = self._connect()
                try:
                    yield db
                finally:
                    is_spent = db.in_transaction or self._closed or self._is_in_read_only_folder
                    if is_spent or len(self._idle) >= _IDLE_CONNECTIONS:
                        db.close()
                    else:
                        self._idle.append(db)
            except sqlite3.Error as error:
                raise self._failure(getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF) from error

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction, or part of the one that this thread is in. What can be recomputed need not be `durable`."""
        if db := getattr(self._current, "db", None):
            yield db
            return
        if self._is_outdated:  # Only a read-only file stays so, but SQLite would complain of a missing table.
            raise self._failure(sqlite3.SQLITE_READONLY)
        with self._turn_to_write(), self.reading() as db:
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            db.execute("BEGIN IMMEDIATE")
            self._current.db = db
            try:
                with db:
                    yield db
            finally:
                self._current.db = None

    @contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        if not self._writer.acquire(timeout=BUSY_SECONDS):
            raise self._failure(sqlite3.SQLITE_BUSY)
        try:
            yield
        finally:
            self._writer.release()

    def empty_wal(self) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        with self._turn_to_write(), self.reading() as db:
            db.execute("PRAGMA synchronous = FULL")
            # Another process's checkpoint makes this one give up at once.
            while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"It is deleted, but a long read by another connection keeps its bytes in {self.path}. "
                        "End that read, and repeat the call."
                    )
                time.sleep(0.01)

    def _failure(self, code: int) -> StorageError:
        return StorageError(f"Cannot use {self.path}: {_FIXES.get(code, f'SQLite reported error {code}')}.")


def file_uri(path: PurePath) -> str:
    """Unlike `Path.as_uri`, this keeps a Windows share's server in the path, because SQLite takes no host."""
    name = path.as_posix()
    return f"file://{'' if name.startswith('/') else '/'}{quote(os.fsencode(name), safe='/:')}"


def _use_wal(db: sqlite3.Connection) -> None:
    """Switching the journal mode ignores the busy timeout, and workers often start together."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            with closing(db.execute("PRAGMA journal_mode = WAL")):
                return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
