"""Open a user's text file, however their editor saved it."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from conversational.errors import InvalidInputError

File = str | os.PathLike[str] | IO[Any]

ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as raw, as_text(raw, str(path)) as text:
        yield text


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    if is_open_database(path):
        raise InvalidInputError(f"{path} is a database. Open it as a memory, and dump it to a file first.")
    try:
        with open(path, "rb") as raw:
            yield raw
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@contextmanager
def as_text(raw: Any, name: str) -> Iterator[io.TextIOWrapper]:
    """A buffered binary file as UTF-8, or as UTF-16 or -32 with a byte order mark; with any line ending."""
    start = raw.peek(4)[:4]
    if start.startswith((*ZIP_MARKS, b"\x1f\x8b")):
        raise InvalidInputError(f"{name} is an archive. Unpack it, and name the file inside.")
    text = io.TextIOWrapper(raw, next((encoding for mark, encoding in _MARKS if start.startswith(mark)), "utf-8-sig"))
    try:
        yield text
    except UnicodeError:
        raise InvalidInputError(f"{name}{_first_bad_line(raw)} is not UTF-8 text. Save the file as UTF-8.") from None


def is_open_database(path: Path) -> bool:
    """Told without opening it: closing any descriptor of a SQLite file drops all of this process's locks on it."""
    real = path.resolve()
    if real.name.endswith(("-wal", "-shm")):
        return real.with_name(real.name[:-4]).exists()
    return os.path.exists(f"{real}-wal")


def _first_bad_line(raw: IO[bytes]) -> str:
    if raw.seekable():
        raw.seek(0)
        for number, line in enumerate(raw, 1):
            try:
                line.decode()
            except UnicodeError:
                return f", line {number},"
    return ""
