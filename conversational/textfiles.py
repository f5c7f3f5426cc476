"""Open a user's text file, however their editor saved it."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conversational.errors import InvalidInputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """UTF-8, or UTF-16 or -32 with a byte order mark; any line ending."""
    try:
        with open(path, "rb") as raw:
            start = raw.peek(4)[:4]
            if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
                raise InvalidInputError(f"{path} is an archive. Unpack it, and name the file inside.")
            yield io.TextIOWrapper(raw, next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig"))
    except UnicodeError:
        raise InvalidInputError(f"{path}{_first_bad_line(path)} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _first_bad_line(path: Path) -> str:
    if path.is_file():
        with open(path, "rb") as raw:
            for number, line in enumerate(raw, 1):
                try:
                    line.decode()
                except UnicodeError:
                    return f", line {number},"
    return ""
