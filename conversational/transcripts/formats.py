"""Recognise a transcript's format, and read it as records. A record of no named session has an empty `session_id`."""

from __future__ import annotations

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, messages_from_dict

from conversational.display import printable
from conversational.errors import InvalidInputError
from conversational.inputs import as_timestamp, offset_of, optional_id
from conversational.messages import Annotations, annotated, as_message, to_record
from conversational.transcripts.dump_format import FORMAT, Entry, Owner, check_header, parse_entry
from conversational.transcripts.exports import ROLES, exported_messages, lowered
from conversational.transcripts.json_stream import BadLine, json_values
from conversational.transcripts.sources import Source

logger = logging.getLogger("conversational")

_TIME_KEYS = ("at", "timestamp", "created_at", "createdat", "create_time", "created", "time", "date")
_CHUNK_TYPES = {
    f"{role}messagechunk".lower(): f"{role}MessageChunk"
    for role in ("AI", "Human", "Tool", "System", "Chat", "Function")
}
_MOST_WARNINGS = 10
_MILLISECONDS_FROM = 1e11


def read_transcripts(sources: Sequence[Source], *, warn: bool) -> Iterator[Entry]:
    """With `warn`, what is left out is logged: once for each kind and file, with the first line that has it."""
    now = round(time.time(), 6)
    for source in sources:
        reader, empty, left_out = _Reader(now), True, Counter[str]()
        first_lines: dict[str, int] = {}
        with source.open() as file:
            try:
                for line, value in json_values(file):
                    empty = False
                    try:
                        yield from reader.entries(value, {})
                    except InvalidInputError as error:
                        raise BadLine(line, str(error)) from None
                    while reader.left_out:
                        left_out[what := reader.left_out.pop()] += 1
                        first_lines.setdefault(what, line)
            except BadLine as bad:
                problem = bad.problem if bad.problem.endswith((".", "?")) else f"{bad.problem}."
                raise InvalidInputError(f"{source.name}, line {bad.line}: {problem} Nothing was imported.") from None
        if empty and len(sources) == 1:
            raise InvalidInputError(f"{source.name} holds no messages. Name a JSON or JSON Lines transcript.")
        for what, count in left_out.most_common(_MOST_WARNINGS) if warn else ():
            logger.warning(
                "%s, line %d: left out %s (%d in all).", printable(source.name), first_lines[what], what, count
            )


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
        self.left_out: list[str] = []

    def entries(self, value: Any, outer: dict[str, Any]) -> Iterator[Entry]:
        if not isinstance(value, dict):
            raise InvalidInputError("Expected an object with 'role' and 'content'. Correct or remove it.")
        fields = lowered(value)
        if fields.get("format") == FORMAT:
            check_header(fields)
        elif "kind" in fields and ("text" in fields or "role" not in fields):
            yield parse_entry(fields)
        elif not outer and (exported := exported_messages(fields, self.left_out.append)) is not None:
            for message in exported:
                yield from self._message(message)
        elif isinstance(fields.get("messages"), list) and not outer:
            shared = {key: fields.get(key) for key in ("session_id", "user_id")}
            with suppress(InvalidInputError):  # Such a key may well mean something else here.
                if began := _take_time(fields):
                    thread = self._threads.setdefault(optional_id(shared["session_id"], "session_id") or "", _Thread())
                    thread.shown_at, thread.offset = began
            for number, item in enumerate(fields["messages"], 1):
                try:
                    yield from self.entries(item, shared)
                except InvalidInputError as error:
                    raise InvalidInputError(f"message {number}: {error}") from None
        else:
            yield from self._message(outer | fields)

    def _message(self, fields: dict[str, Any]) -> Iterator[Entry]:
        session_id, user_id = (optional_id(fields.pop(name, None), name) for name in ("session_id", "user_id"))
        if user_id:
            yield Owner(session_id or "", user_id)
        thread = self._threads.setdefault(session_id or "", _Thread())
        if time_and_offset := _take_time(fields):
            thread.at, thread.offset = time_and_offset
            thread.shown_at = thread.at
        message = _as_message(fields)
        record = to_record(message, session_id or "", "", self._now if thread.shown_at is None else thread.shown_at)
        # An id that depends on everything before it: loading a file again, even after it has grown, repeats nothing.
        chained = ascii((thread.digest, record.role, record.name, record.text, record.extra, message.id, thread.at))
        thread.digest = hashlib.sha256(chained.encode()).hexdigest()[:32]
        if not thread.turn_id or (record.role == "user" and thread.role in ("assistant", "tool")):
            thread.turn_id = hashlib.sha256(f"{session_id}:{thread.digest}".encode()).hexdigest()[:32]
        thread.role = record.role
        record = annotated(record, Annotations(thread.offset))
        yield record._replace(id=record.id if message.id else thread.digest, turn_id=thread.turn_id)


def _take_time(fields: dict[str, Any]) -> tuple[float, int] | None:
    key = next((key for key in _TIME_KEYS if fields.get(key) not in (None, "")), None)
    if key is None:
        fields.pop("at", None)
        return None
    value = fields.pop(key)
    if isinstance(value, str) and len(value) > 8 and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    if isinstance(value, int | float) and _MILLISECONDS_FROM < value < 1e15:
        value /= 1000
    return as_timestamp(value, repr(key)), offset_of(value)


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
