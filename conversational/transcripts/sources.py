"""What `load` was given, as text files that can each be read twice: paths, open files, folders and zips."""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from conversational.errors import InvalidInputError
from conversational.textfiles import ZIP_MARKS, File, as_text, open_bytes, open_text

MAX_UNPACKED_BYTES = 2_000_000_000
MAX_FILES = 100_000

_TRANSCRIPT = re.compile(r"[^.].*\.(json|jsonl|ndjson)", re.IGNORECASE)
# An export has other JSON files beside these, about the account.
_OF_AN_EXPORT = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)


class Source(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[TextIO]]


def sources_of(file: File, closing: ExitStack) -> list[Source]:
    """A zip stays open until `closing` closes. Nothing is ever extracted to disk."""
    if hasattr(file, "read"):
        return _in_stream(file, "The open file", closing)
    if not isinstance(file, str | os.PathLike):
        raise InvalidInputError(f"A {type(file).__name__} cannot be loaded. Pass a path or an open file.")
    path = Path(file).expanduser()
    if path.is_dir():
        names = _transcripts([found.relative_to(path).as_posix() for found in path.rglob("*") if found.is_file()], path)
        return [Source(str(path / name), partial(open_text, path / name)) for name in names]
    with open_bytes(path) as raw:
        if not path.is_file():  # A pipe can be read only once.
            return _in_stream(raw, str(path), closing)
        is_zip = raw.peek(4).startswith(ZIP_MARKS)
    return _in_zip(path, str(path), closing) if is_zip else [Source(str(path), partial(open_text, path))]


def _in_stream(stream: Any, name: str, closing: ExitStack) -> list[Source]:
    try:
        data = stream.read(MAX_UNPACKED_BYTES + 1)
    except UnicodeError:
        raise InvalidInputError(f"{name} cannot be decoded. Open it in binary mode.") from None
    except (OSError, ValueError):
        raise InvalidInputError(f"{name} cannot be read. Open it for reading.") from None
    if len(data) > MAX_UNPACKED_BYTES:
        raise InvalidInputError(f"{name} has over {MAX_UNPACKED_BYTES:,} bytes. Pass its path, which is streamed.")
    if isinstance(data, str):
        return [Source(name, lambda: io.StringIO(data, newline=None))]
    if data.startswith(ZIP_MARKS):
        return _in_zip(io.BytesIO(data), name, closing)
    return [Source(name, lambda: as_text(io.BufferedReader(io.BytesIO(data)), name))]


def _in_zip(file: Path | IO[bytes], name: str, closing: ExitStack) -> list[Source]:
    with _zip_errors(name):
        archive = closing.enter_context(zipfile.ZipFile(file))
    members = _transcripts(archive.namelist(), name)
    # No member gives more bytes than its entry declares.
    if sum(archive.getinfo(member).file_size for member in members) > MAX_UNPACKED_BYTES:
        raise InvalidInputError(
            f"{name} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. If you trust it, unpack it, and load the folder."
        )

    @contextmanager
    def open_member(member: str) -> Iterator[TextIO]:
        with _zip_errors(name), archive.open(member) as raw, as_text(raw, f"{name}: {member}") as text:
            yield text

    return [Source(f"{name}: {member}", partial(open_member, member)) for member in members]


@contextmanager
def _zip_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InvalidInputError(
            f"{name} is a damaged or encrypted archive. Download it again, or unpack it and load the folder."
        ) from None


def _transcripts(paths: Sequence[str], holder: object) -> list[str]:
    names = {path: path.replace("\\", "/").rpartition("/")[2] for path in paths}
    chosen = [path for path, name in names.items() if _OF_AN_EXPORT.fullmatch(name)]
    chosen = chosen or [path for path, name in names.items() if _TRANSCRIPT.fullmatch(name)]
    if not chosen:
        raise InvalidInputError(f"{holder} holds no .json or .jsonl file. Name an export, or a folder of transcripts.")
    if len(chosen) > MAX_FILES:
        raise InvalidInputError(f"{holder} holds over {MAX_FILES:,} transcripts. Load it in parts.")
    return sorted(chosen, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), path.lower()))
