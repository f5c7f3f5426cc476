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
from conversational.transcripts.exports import FORMATS_READ

MAX_UNPACKED_BYTES = 2_000_000_000
MAX_FILES = 100_000

_TRANSCRIPT = re.compile(r"[^.].*\.(json|jsonl|ndjson)", re.IGNORECASE)
# An export has other JSON files beside these, about the account.
_OF_AN_EXPORT = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)
_OF_A_TAKEOUT = re.compile(r"(?:^|/)Takeout/[^/]+/[^/]*(?:Gemini|Bard)[^/]*/[^/]+$", re.IGNORECASE)
# Claude Code keeps these beside its logs.
_OF_A_LOG = re.compile(r"sessions-index\.json|agent-.*\.meta\.json")
_ZIP = re.compile(r"[^.].*\.zip", re.IGNORECASE)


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
    """An export may have its conversations in zips within its zip. Those are read into memory."""
    with _zip_errors(name):
        archive = closing.enter_context(zipfile.ZipFile(file))
        members = {path: (archive, path) for path in archive.namelist()}
        has_own = any(_TRANSCRIPT.fullmatch(_file_name(path)) for path in members)
        zips = [path for path in members if _ZIP.fullmatch(_file_name(path))]
        zips = [path for path in zips if not has_own or "conversations" in _file_name(path).lower()]
        _check_size([members[path] for path in zips], name)
        for path in zips:
            inner = closing.enter_context(zipfile.ZipFile(io.BytesIO(archive.read(path))))
            members |= {f"{path}/{inner_path}": (inner, inner_path) for inner_path in inner.namelist()}
    chosen = _transcripts(list(members), name)
    _check_size([members[path] for path in chosen], name)

    @contextmanager
    def open_member(path: str) -> Iterator[TextIO]:
        holder, member = members[path]
        with _zip_errors(name), holder.open(member) as raw, as_text(raw, f"{name}: {path}") as text:
            yield text

    return [Source(f"{name}: {path}", partial(open_member, path)) for path in chosen]


def _check_size(members: Sequence[tuple[zipfile.ZipFile, str]], name: str) -> None:
    """No member gives more bytes than its entry declares."""
    if sum(archive.getinfo(member).file_size for archive, member in members) > MAX_UNPACKED_BYTES:
        raise InvalidInputError(
            f"{name} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. If you trust it, unpack it, and load the folder."
        )


@contextmanager
def _zip_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InvalidInputError(
            f"{name} is a damaged or encrypted archive. Download it again, or unpack it and load the folder."
        ) from None


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _transcripts(paths: Sequence[str], holder: object) -> list[str]:
    paths = [
        path for path in paths if _TRANSCRIPT.fullmatch(name := _file_name(path)) and not _OF_A_LOG.fullmatch(name)
    ]
    chosen = [path for path in paths if _OF_AN_EXPORT.fullmatch(_file_name(path))]
    chosen = chosen or [path for path in paths if _OF_A_TAKEOUT.search(f"{holder}/{path}".replace("\\", "/"))] or paths
    if not chosen:
        raise InvalidInputError(f"{holder} holds no .json or .jsonl file. {FORMATS_READ}")
    if len(chosen) > MAX_FILES:
        raise InvalidInputError(f"{holder} holds over {MAX_FILES:,} transcripts. Load it in parts.")
    return sorted(chosen, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), path.lower()))
