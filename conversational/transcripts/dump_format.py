"""The library's own export: JSON Lines behind a header that gives the format's version."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from conversational.clock import at_offset
from conversational.errors import InvalidInputError, StorageError
from conversational.inputs import as_id, as_timestamp, offset_of, optional_id, storable
from conversational.messages import Annotations, annotations_of, other_fields, to_message, to_record
from conversational.recall.branches import Branch
from conversational.records import Pin, Record

FORMAT = "conversational"
VERSION = 1


class Owner(NamedTuple):
    session_id: str
    user_id: str | None


Entry = Owner | Record | Pin


def write_entries(file: TextIO, entries: Iterable[Entry], *, ascii_only: bool = False) -> int:
    messages = 0
    file.write(json.dumps({"format": FORMAT, "version": VERSION}) + "\n")
    for entry in entries:
        file.write(json.dumps(_fields(entry), ensure_ascii=ascii_only) + "\n")
        messages += isinstance(entry, Record)
    return messages


def write_dump(path: Path, entries: Iterable[Entry]) -> int:
    try:
        with _replacing(path) as file:
            return write_entries(file, entries)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Choose a writable path.") from None


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """The file is private to its owner, and takes its name only once it is complete."""
    # A lone surrogate is written as its JSON escape.
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": "\n"}
    if path.exists() and not path.is_file():
        with open(path, "w", **text) as file:
            yield file
        return
    if path.exists() and _is_database(path):
        raise InvalidInputError(
            f"{path} is a database, and would be overwritten. Name another file, such as export.jsonl."
        )
    descriptor, temporary = tempfile.mkstemp(dir=path.resolve().parent, prefix=".export-")
    try:
        with open(descriptor, "w", **text) as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path.resolve())
    finally:
        Path(temporary).unlink(missing_ok=True)


def _is_database(path: Path) -> bool:
    # Opening and closing a database that this process is using would drop its locks, so its -wal file is tried first.
    if Path(f"{path.resolve()}-wal").exists() or path.name.endswith(("-wal", "-shm")):
        return True
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _fields(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, Owner):
        return {"kind": "session", **entry._asdict()}
    if isinstance(entry, Pin):
        return {"kind": "pin", **vars(entry)}
    annotations = annotations_of(entry)
    fields = {"kind": "message", **entry._asdict(), "at": at_offset(entry.at, annotations.offset).isoformat()}
    fields["extra"] = other_fields(entry)
    return {key: value for key, value in fields.items() if key != "seq" and (value or key == "text")}


def check_header(fields: dict[str, Any]) -> None:
    if str(fields.get("version")).removesuffix(".0") not in map(str, range(1, VERSION + 1)):
        raise InvalidInputError(
            f"This export is in a format newer than {VERSION}, which this release reads. Upgrade conversational."
        )


def parse_entry(fields: dict[str, Any]) -> Entry:
    kind = str(fields["kind"]).strip().lower()
    session_id, user_id = (optional_id(fields.get(name), name) for name in ("session_id", "user_id"))
    text = fields.get("text")
    if kind == "session":
        return Owner(as_id(session_id, "session_id"), user_id)
    if kind == "pin" and isinstance(text, str) and (session_id is None) != (user_id is None):
        return Pin(as_id(fields.get("key"), "key"), storable(text), session_id, user_id)
    if kind == "message" and isinstance(text, str):
        ids = [as_id(fields.get(name), name) for name in ("session_id", "id", "turn_id")]
        at = as_timestamp(fields.get("at"), "at")
        try:
            branch = str(Branch.parse(storable(fields["branch"]))) if fields.get("branch") else ""
            extra = json.dumps(fields["extra"]) if fields.get("extra") else ""
            record = Record(
                0, ids[0], ids[1], ids[2], at, fields["role"].strip().lower(), fields.get("name"), text, extra, branch
            )
            message = to_message(record)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        else:
            return to_record(
                message, record.session_id, record.turn_id, at, branch, Annotations(offset_of(fields["at"]))
            )
    raise InvalidInputError("This is not a session, a message or a pin as an export has them. Correct or remove it.")
