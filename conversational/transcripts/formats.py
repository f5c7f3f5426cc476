"""Recognise a transcript's format, and read it as records. A record of no named session has an empty `session_id`."""

from __future__ import annotations

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from langchain_core.messages import BaseMessage, messages_from_dict

from conversational.display import printable
from conversational.errors import InvalidInputError
from conversational.inputs import optional_id
from conversational.messages import Action, Annotations, annotated, as_message, to_record
from conversational.records import ACTION
from conversational.transcripts.chat_apps import is_empty
from conversational.transcripts.dump_format import FORMAT, KINDS, Entry, Owner, check_header, parse_entry
from conversational.transcripts.exports import EXPORTS, FORMATS_READ, Export
from conversational.transcripts.fields import ROLES, AmbiguousDateError, Fields, lowered, take_time
from conversational.transcripts.json_stream import BadLine, json_values
from conversational.transcripts.sources import Source

logger = logging.getLogger("conversational")

_CHUNK_TYPES = {
    f"{role}messagechunk".lower(): f"{role}MessageChunk"
    for role in ("AI", "Human", "Tool", "System", "Chat", "Function")
}
_MOST_WARNINGS = 10


def read_transcripts(files: Sequence[Sequence[Source]], *, warn: bool) -> Iterator[Entry]:
    """Each of `files` is one that the user named: a file, or those in a folder or a zip. Each must give something.

    With `warn`, what is left out is logged: once for each kind and file, with the first line that has it.
    """
    now = round(time.time(), 6)
    for sources in files:
        has_any = False
        for source in sources:
            reader = _Reader(now)
            try:
                with source.open() as file:
                    yield from reader.read(file)
            except BadLine as bad:
                problem = bad.problem if bad.problem.endswith((".", "?")) else f"{bad.problem}."
                formats = "" if reader.has_any else f" {FORMATS_READ}"
                raise InvalidInputError(
                    f"{source.name}, line {bad.line}: {problem} Nothing was imported.{formats}"
                ) from None
            has_any = has_any or reader.has_any
            for what, count in reader.left_out.most_common(_MOST_WARNINGS) if warn else ():
                line = reader.first_lines[what]
                logger.warning("%s, line %d: left out %s (%d in all).", printable(source.name), line, what, count)
        if not has_any:
            others = ", and nor do the files beside it" * (len(sources) > 1)
            raise InvalidInputError(f"{sources[0].name} holds no messages that can be imported{others}. {FORMATS_READ}")


@dataclass
class _Thread:
    """A session so far. `at` is the last time that a message gave; `shown_at` may be its conversation's."""

    at: float | None = None
    shown_at: float | None = None
    offset: int = 0
    digest: str = ""
    turn_id: str = ""
    role: str = ""


class _Reader:
    """Reads one file. `now` is the time of a message that has none, and nothing before it to take one from."""

    def __init__(self, now: float) -> None:
        self._threads: dict[str, _Thread] = {}
        self._now = now
        self._line, self._is_a_dump = 1, False
        # The objects of the formats that are read as a whole.
        self._gathered: dict[Export, list[Fields]] = {}
        self.has_any = False
        self.left_out = Counter[str]()
        self.first_lines: dict[str, int] = {}

    def read(self, file: TextIO) -> Iterator[Entry]:
        values = json_values(file)
        while found := next(values, None):
            self._line, value = found
            yield from self._on_its_line(self._entries(value))
        self._line = 1
        for export, objects in self._gathered.items():
            yield from self._on_its_line(self._exported(export, objects))

    def _on_its_line(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        try:
            for entry in entries:
                self.has_any = True
                yield entry
        except InvalidInputError as error:
            raise BadLine(self._line, str(error)) from None

    def _warn(self, what: str) -> None:
        self.left_out[what] += 1
        self.first_lines.setdefault(what, self._line)

    def _entries(self, value: Any) -> Iterator[Entry]:
        fields = _as_object(value)
        if fields.get("format") == FORMAT:
            self.has_any = self._is_a_dump = True
            check_header(fields)
        elif self._is_of_a_dump(fields):
            yield parse_entry(fields)
        elif export := next((export for export in EXPORTS if export.fits(fields)), None):
            if export.reads_whole_file:
                self._gathered.setdefault(export, []).append(fields)
            else:
                yield from self._exported(export, fields)
        elif self._gathered:
            self._warn("an entry of an unknown kind")
        elif isinstance(fields.get("messages"), list):
            yield from self._conversation(fields)
        elif "role" not in fields and is_empty(fields):
            self._warn("a conversation that has no messages")
        elif self.has_any or fields.keys() & {"role", "type", "content"}:
            yield from self._message(fields)
        else:
            raise InvalidInputError("This is in no format that is known.")

    def _is_of_a_dump(self, fields: Fields) -> bool:
        if "kind" not in fields or "messages" in fields or ("role" in fields and "text" not in fields):
            return False
        return self._is_a_dump or str(fields["kind"]).strip().lower() in KINDS

    def _exported(self, export: Export, given: Fields | list[Fields]) -> Iterator[Entry]:
        for message in export.messages(given, self._warn):
            yield from self._message(message)

    def _conversation(self, fields: Fields) -> Iterator[Entry]:
        shared = {key: fields.get(key) for key in ("session_id", "user_id")}
        try:
            if began := take_time(fields):
                thread = self._threads.setdefault(optional_id(shared["session_id"], "session_id") or "", _Thread())
                thread.shown_at, thread.offset = began
        except AmbiguousDateError:
            raise
        except InvalidInputError:  # Such a key may well mean something else here.
            self._warn("a conversation's time, which is not a date such as 2024-05-24")
        for number, item in enumerate(fields["messages"], 1):
            try:
                own = _as_object(item)
                yield from [parse_entry(own)] if self._is_of_a_dump(own) else self._message(shared | own)
            except InvalidInputError as error:
                raise InvalidInputError(f"message {number}: {error}") from None

    def _message(self, fields: dict[str, Any]) -> Iterator[Entry]:
        session_id, user_id = (optional_id(fields.pop(name, None), name) for name in ("session_id", "user_id"))
        if user_id:
            yield Owner(session_id or "", user_id)
        thread = self._threads.setdefault(session_id or "", _Thread())
        if time_and_offset := take_time(fields):
            thread.at, thread.offset = time_and_offset
            thread.shown_at = thread.at
        message = fields["action"] if isinstance(fields.get("action"), Action) else _as_message(fields)
        record = to_record(message, session_id or "", "", self._now if thread.shown_at is None else thread.shown_at)
        # An id that depends on everything before it: loading a file again, even after it has grown, repeats nothing.
        chained = ascii((thread.digest, record.role, record.name, record.text, record.extra, message.id, thread.at))
        thread.digest = hashlib.sha256(chained.encode()).hexdigest()[:32]
        if not thread.turn_id or (record.role == "user" and thread.role in ("assistant", "tool", ACTION)):
            thread.turn_id = hashlib.sha256(f"{session_id}:{thread.digest}".encode()).hexdigest()[:32]
        thread.role = record.role
        record = annotated(record, Annotations(thread.offset))
        yield record._replace(id=record.id if message.id else thread.digest, turn_id=thread.turn_id)


def _as_object(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise InvalidInputError("Expected an object with 'role' and 'content'. Correct or remove it.")
    return lowered(value)


def _as_message(fields: dict[str, Any]) -> BaseMessage:
    role = str(fields.get("role") or fields.get("type")).strip().lower()
    message = None
    if isinstance(fields.get("data"), dict) and "content" not in fields:
        try:
            message = as_message(
                messages_from_dict([{"type": _CHUNK_TYPES.get(role, role), "data": fields["data"]}])[0]
            )
        except (ValueError, TypeError, KeyError):
            message = None
    elif "content" in fields or "tool_calls" in fields:
        given = {key: value for key, value in fields.items() if value is not None and key != "type"}
        message = as_message({"content": "", **given, "role": ROLES.get(role, role)})
    if message is None:
        raise InvalidInputError(
            "This is not a message. It needs a 'role' (user, assistant, system or tool) and a 'content' that is text "
            "or a list of blocks; a tool's also needs 'tool_call_id'."
        )
    return message
