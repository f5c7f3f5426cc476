"""The library's own export: JSON Lines behind a header that gives the format's version."""

from __future__ import annotations

import codecs
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from conversational.clock import at_offset
from conversational.errors import InvalidInputError, StorageError, describe
from conversational.inputs import as_id, as_timestamp, offset_of, optional_id, storable
from conversational.messages import Annotations, annotations_of, other_fields, readable, to_message, to_record
from conversational.metadata import as_metadata
from conversational.recall.branches import Branch
from conversational.records import Pin, Record
from conversational.textfiles import File, is_open_database

FORMAT = "conversational"
VERSION = 3
KINDS = ("session", "message", "pin", "notes")


class Owner(NamedTuple):
    session_id: str
    user_id: str | None


class NotesEntry(NamedTuple):
    """The fields of one of a session's rows of notes, with messages named by their ids."""

    session_id: str
    id: str
    fields: dict[str, Any]

    @property
    def depends_on(self) -> dict[str, list[tuple[str, str]]]:
        return dict(self.fields["depends_on"])


Entry = Owner | Record | Pin | NotesEntry


def write_entries(file: TextIO, entries: Iterable[Entry], *, ascii_only: bool = False) -> int:
    messages = 0
    file.write(json.dumps({"format": FORMAT, "version": VERSION}) + "\n")
    for entry in entries:
        file.write(json.dumps(_fields(entry), ensure_ascii=ascii_only) + "\n")
        messages += isinstance(entry, Record)
    return messages


def write_dump(file: File, entries: Iterable[Entry]) -> int:
    """An open file, in text or binary mode, is left open."""
    if hasattr(file, "write"):
        return _write_to_stream(file, entries)
    if not isinstance(file, str | os.PathLike):
        raise InvalidInputError(f"Cannot dump to a {type(file).__name__}. Pass a path or an open file.")
    path = Path(file).expanduser()
    try:
        with _replacing(path) as text:
            return write_entries(text, entries)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Choose a writable path.") from None


def _write_to_stream(stream: Any, entries: Iterable[Entry]) -> int:
    try:
        try:
            stream.write("")
        except TypeError:
            stream = codecs.getwriter("utf-8")(stream)
        return write_entries(stream, entries, ascii_only=True)  # Whatever its encoding is.
    except (OSError, ValueError) as error:
        raise StorageError(f"Cannot write to the open file ({describe(error)}). Open it for writing.") from None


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
    if is_open_database(path):
        return True
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _fields(entry: Entry) -> dict[str, Any]:
    if isinstance(entry, Owner):
        return {"kind": "session", **entry._asdict()}
    if isinstance(entry, Pin):
        fields = {name: value for name, value in vars(entry).items() if name != "until"}
        return {"kind": "pin", **fields} | ({"until": entry.until.isoformat()} if entry.until else {})
    if isinstance(entry, NotesEntry):
        return {"kind": "notes", "session_id": entry.session_id, "id": entry.id, **entry.fields}
    annotations = annotations_of(entry)
    fields = {"kind": "message", **entry._asdict(), "at": at_offset(entry.at, annotations.offset).isoformat()}
    fields |= {"extra": other_fields(entry), "metadata": annotations.metadata, "private": annotations.is_private}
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
    if kind == "notes" and session_id:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            return _parse_notes(session_id, fields)
    if kind == "pin" and isinstance(text, str) and (session_id is None) != (user_id is None):
        until = at_offset(as_timestamp(fields["until"], "until"), 0) if fields.get("until") else None
        return Pin(as_id(fields.get("key"), "key"), storable(text), session_id, user_id, until)
    if kind == "message" and isinstance(text, str):
        ids = [as_id(fields.get(name), name) for name in ("session_id", "id", "turn_id")]
        at = as_timestamp(fields.get("at"), "at")
        annotations = Annotations(offset_of(fields["at"]), as_metadata(fields.get("metadata")))
        annotations = annotations._replace(is_private=bool(fields.get("private")))
        try:
            branch = str(Branch.parse(storable(fields["branch"]))) if fields.get("branch") else ""
            extra = json.dumps(fields["extra"]) if fields.get("extra") else ""
            record = Record(
                0, ids[0], ids[1], ids[2], at, fields["role"].strip().lower(), fields.get("name"), text, extra, branch
            )
            message = to_message(record)
            if not isinstance(record.name, str | None) or readable(record).role != record.role:
                raise TypeError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            pass
        else:
            return to_record(message, record.session_id, record.turn_id, at, branch, annotations)
    raise InvalidInputError(
        "This is not a session, a message, a pin or notes as an export has them. Correct or remove it."
    )


def _parse_notes(session_id: str, fields: dict[str, Any]) -> NotesEntry:
    def ids(values: Any) -> list[str]:
        return [as_id(value, "A message's id") for value in values]

    def note(given: dict[str, Any]) -> dict[str, Any]:
        own = {"id": as_id(given["id"], "A note's id"), "kind": kind_of(given["kind"]), "text": storable(given["text"])}
        if "replaces" in given:  # As version 2 has it.
            return {**own, "sources": ids(given["sources"]), "replaces": ids(given["replaces"])}
        links = dict(zip(ids(given["links"]), map(str, given["links"].values()), strict=True))
        return {**own, "sources": ids(given["sources"]), "links": links, "always": bool(given["always"])}

    def kind_of(given: str) -> str:
        if given not in ("fact", "summary"):
            raise ValueError
        return given

    ranges = {name: [(first, last) for first, last in map(ids, pairs)] for name, pairs in fields["depends_on"].items()}
    row: dict[str, Any] = {"type": fields.get("type"), "covers": ids(fields["covers"]), "depends_on": ranges}
    if row["type"] == "Tombstone":
        row |= {"note_kind": kind_of(fields["note_kind"]), "sources": ids(fields["sources"])}
        row |= {name: list(map(int, fields[name])) for name in ("erased_terms", "kept_terms")}
    elif row["type"] in ("Noted", None):
        row |= {"notes": list(map(note, fields["notes"]))} | (
            {"is_linked": bool(fields["is_linked"])} if row["type"] else {}
        )
    elif row["type"] != "Trimmed":
        raise ValueError
    return NotesEntry(session_id, as_id(fields["id"], "id"), row)
