"""The values of a JSON or JSON Lines file, one at a time, each with its line. A top-level list gives its items."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

MAX_VALUE_CHARS = 256_000_000

_CHUNK_CHARS = 1 << 20
# Byte order marks turn up in the middle of files that were joined, and Ctrl-Z at the end of old ones.
_BLANK = re.compile(r"[\s\ufeff\x1a]*")


class BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


class _Reader:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer, self._position = "", 0
        self._decoder = json.JSONDecoder()
        self.line = 1

    def _read_more(self) -> bool:
        self._buffer, self._position = self._buffer[self._position :], 0
        if len(self._buffer) > MAX_VALUE_CHARS:
            raise BadLine(self.line, f"one value is over {MAX_VALUE_CHARS:,} characters. Write it as JSON Lines")
        more = self._file.read(max(_CHUNK_CHARS, len(self._buffer)))
        self._buffer += more
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            blank = _BLANK.match(self._buffer, self._position)
            self._advance(blank.end() if blank else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                later = self._buffer.count("\n", self._position, error.pos)
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string")
                if not (cut_short and self._read_more()):
                    where = f" on line {self.line + later}" if later else ""
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadLine(
                        self.line, f"this is not valid JSON ({problem}{where}). Correct or remove it"
                    ) from None
            except (RecursionError, ValueError):
                raise BadLine(self.line, "a value is nested too deeply, or a number is too long. Simplify it") from None
            else:
                line = self.line
                self._advance(end)
                return line, value


def json_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    reader = _Reader(file)
    if reader.peek() not in ("", "[", "{"):
        raise BadLine(reader.line, "this file is not JSON. If it is an export, make it again as JSON")
    while reader.peek():
        if not reader.take("["):
            yield reader.value()
            reader.take(",")
            continue
        while not reader.take("]"):
            yield reader.value()
            if not reader.take(",") and reader.peek() != "]":
                raise BadLine(reader.line, "the list lacks a comma or its closing bracket. Is the file complete?")
