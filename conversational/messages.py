"""LangChain messages to stored records, and back, with nothing lost."""

from __future__ import annotations

import base64
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
)

from conversational import openai_items
from conversational.errors import InvalidInputError
from conversational.inputs import as_id, storable
from conversational.metadata import Metadata
from conversational.records import ACTION, UNREADABLE, Record

MAX_TEXT_CHARS = 5_000_000
MAX_EXTRA_CHARS = 64_000_000
MAX_DEPTH = 500

logger = logging.getLogger("conversational")
_decode_start = json.JSONDecoder().raw_decode


class Action(ChatMessage):
    """A tool call that ran, as `remember_tools` keeps it. It has the tool's name, and the call and its result."""

    role: str = ACTION
    # "error" if it failed.
    status: str | None = None
    digest: str | None = None


_CLASSES: dict[str, type[BaseMessage]] = {
    "user": HumanMessage,
    "assistant": AIMessage,
    "tool": ToolMessage,
    "system": SystemMessage,
    "function": FunctionMessage,
    ACTION: Action,
    "chat": ChatMessage,
}
# Some chat templates supply the opening tag themselves, so that the reply has only the closing one.
_REASONING = re.compile(
    r"\s*<(think|thinking|thought|reasoning)>.*?(?:</\1>\s*|\Z)|\s*\[THINK\].*?(?:\[/THINK\]\s*|\Z)|[^<`]*</think>\s*",
    re.S | re.I,
)
# What JSON cannot hold: bytes, and a string with the two halves of a surrogate pair, which it would read as one.
_BYTES_KEY, _PIECES_KEY = "__bytes__", "__pieces__"
_BETWEEN_HALVES = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_EXPECTED = "Use LangChain messages, (role, text) pairs, or dicts with 'role' and 'content'."

# The key of a record's `extra` that is ours, and not one of the message's fields. It comes first when it is there.
_OWN_KEY = "__conversational__"
_OWN_START = f'{{"{_OWN_KEY}":'


class Annotations(NamedTuple):
    """What is kept with a message besides its own fields."""

    # That of its time from UTC, in seconds.
    offset: int = 0
    metadata: Metadata | None = None
    edited: bool = False
    # The id that it has in a checkpointed thread, if that is not its own.
    alias: str = ""
    # Whether a turn with no user said it, beside a shared memory. It is not shared even if a team claims its session.
    is_private: bool = False


_NO_ANNOTATIONS = Annotations()


def annotations_of(record: Record) -> Annotations:
    if record.extra.startswith(_OWN_START):
        with suppress(ValueError, TypeError):
            return Annotations(**_decode_start(record.extra, len(_OWN_START))[0])
    return _NO_ANNOTATIONS


def listed(value: Any) -> list[Any]:
    """Several messages in any form, or one alone, as a list."""
    if hasattr(value, "to_messages"):
        return list(value.to_messages())
    if isinstance(value, str | BaseMessage | Mapping) or _is_pair(value) or openai_items.is_of_the_sdk(value):
        return [value]
    if not isinstance(value, Iterable):
        raise InvalidInputError(f"messages must be a list, not {type(value).__name__}. {_EXPECTED}")
    return list(value)


def as_messages(value: object) -> list[BaseMessage]:
    converted: list[BaseMessage] = []
    for position, given in enumerate(listed(value), 1):
        if (item := openai_items.plain(given)) is openai_items.UNSAID:
            continue
        if (message := as_message(item)) is None:
            raise InvalidInputError(f"Item {position} is not a message. {_EXPECTED}")
        if converted and (joined := openai_items.joined(converted[-1], given, message)):
            converted[-1] = joined
        else:
            converted.append(message)
    return converted


def as_message(item: Any) -> BaseMessage | None:
    try:
        message = message_chunk_to_message(item if isinstance(item, BaseMessage) else convert_to_messages([item])[0])
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError, RecursionError):
        return None  # LangChain's own error would quote the text.
    if isinstance(message, ChatMessage) and message.role in ("user", "assistant", "system"):
        return _CLASSES[message.role](**message.model_dump(exclude={"role", "type"}))
    return message


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and value[0] in (*_CLASSES, "human", "ai", "developer")


def role_of(message: BaseMessage) -> str:
    return next((role for role, kind in _CLASSES.items() if isinstance(message, kind)), message.type)


def text_of(message: BaseMessage) -> str:
    """The words alone: no images, files or reasoning."""
    if isinstance(message.content, str):
        text = message.content
    else:
        # Gemini splits a reply anywhere, even within a word, and Claude at each citation.
        between = "" if isinstance(message, AIMessage) else "\n"
        runs = [run for is_words, blocks in groupby(message.content, is_text) if is_words and (run := list(blocks))]
        text = "\n".join(between.join(b if isinstance(b, str) else b["text"] for b in run) for run in runs)
    return without_reasoning(text) if isinstance(message, AIMessage) else text


def without_reasoning(reply: str) -> str:
    """Open models write their reasoning at the start of the reply, between tags."""
    found = _REASONING.match(reply) if "<" in reply or "[THINK]" in reply else None
    return reply[found.end() :] if found else reply


def is_text(block: str | dict[str, Any]) -> bool:
    if isinstance(block, str):
        return True
    return block.get("type") in ("text", "input_text", "output_text") and isinstance(block.get("text"), str)


def wording(message: BaseMessage) -> tuple[str, str]:
    """What tells a message from others when it has no id; equal to a record's `(role, text)`."""
    return role_of(message), storable(text_of(message))


def calls_of(message: BaseMessage) -> list[str]:
    return [call["id"] or "" for call in message.tool_calls] if isinstance(message, AIMessage) else []


def whole_pairs(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Keep a tool call only if its results follow at once, and a result only behind its call."""
    kept: list[BaseMessage] = []
    for position, message in enumerate(messages):
        if isinstance(message, AIMessage) and message.tool_calls:
            results = results_after(messages, position)
            pairs = [(call, results[call["id"]].pop(0)) for call in message.tool_calls if results.get(call["id"])]
            if pairs or text_of(message):
                kept.append(message.model_copy(update={"tool_calls": [call for call, _ in pairs]}))
                kept += [result for _, result in pairs]
        elif not isinstance(message, ToolMessage):
            kept.append(message)
    return kept


def results_after(messages: Sequence[BaseMessage], position: int) -> dict[str | None, list[ToolMessage]]:
    """By their calls' ids. Some servers give several calls one id, and then the order tells them apart."""
    results: dict[str | None, list[ToolMessage]] = {}
    for following in range(position + 1, len(messages)):
        if not isinstance(result := messages[following], ToolMessage):
            break
        results.setdefault(result.tool_call_id, []).append(result)
    return results


def to_record(
    message: BaseMessage,
    session_id: str,
    turn_id: str,
    at: float,
    branch: str = "",
    annotations: Annotations | None = None,
) -> Record:
    role = role_of(message)
    if role not in _CLASSES:
        raise InvalidInputError(f"A {type(message).__name__} cannot be stored. {_EXPECTED}")
    text, name = storable(text_of(message)), message.name and storable(message.name)
    rest = {key: value for key, value in message if key not in ("type", "id", _OWN_KEY) and not _is_default(key, value)}
    if rest.get("content") == text:
        del rest["content"]
    if rest.get("name") == name:
        rest.pop("name", None)
    try:
        extra = json.dumps(rest, default=_plain, skipkeys=True, separators=(",", ":")) if rest else ""
        if len(extra) > 2 * MAX_DEPTH and _is_too_deep(extra, json.loads(extra)):
            raise RecursionError
        if "\\ud" in extra and _BETWEEN_HALVES.search(
            json.dumps(rest, default=_plain, skipkeys=True, ensure_ascii=False)
        ):
            extra = json.dumps(_with_pieces(rest), default=_plain, skipkeys=True, separators=(",", ":"))
    except (ValueError, RecursionError):
        raise InvalidInputError(
            f"A message's metadata is circular, or nested more than {MAX_DEPTH} levels deep. Flatten it."
        ) from None
    if len(text) > MAX_TEXT_CHARS or len(extra) > MAX_EXTRA_CHARS:
        raise InvalidInputError(
            f"A message is too large: the limits are {MAX_TEXT_CHARS:,} characters of text and "
            f"{MAX_EXTRA_CHARS:,} of attachments and metadata. Split it, or link to the file."
        )
    message_id = as_id(storable(message.id), "A message's id") if message.id else str(uuid4())
    record = Record(0, session_id, message_id, turn_id, at, role, name, text, extra, branch)
    return annotated(record, annotations) if annotations else record


def to_message(record: Record) -> BaseMessage:
    """This never fails. At worst, the message comes back with its text alone."""
    kind = _CLASSES.get(record.role, ChatMessage)
    fields = {"id": record.id, "content": record.text, "name": record.name, **other_fields(record, restored=True)}
    try:
        return kind(**fields)
    except (ValueError, TypeError, LookupError, AttributeError):
        # Providers and reducers set fields after the message is made, and some would not have passed its checks.
        if not isinstance(fields["content"], str | list):
            fields["content"] = record.text
        required: dict[str, Any] = {"tool": {"tool_call_id": ""}, "chat": {"role": "chat"}}.get(record.role, {})
        return kind.model_construct(**required | fields)


def other_fields(record: Record, *, restored: bool = False) -> dict[str, Any]:
    """The message's fields that the record has no column for: as JSON has them, or else `restored`."""
    if not record.extra:
        return {}
    try:
        has_wrapped = restored and (_BYTES_KEY in record.extra or _PIECES_KEY in record.extra)
        fields = dict(json.loads(record.extra, object_hook=_unwrapped if has_wrapped else None))
        if _is_too_deep(record.extra, fields):
            raise RecursionError
    except (ValueError, TypeError, RecursionError):
        logger.warning("The attachments and metadata of stored message number %d cannot be read.", record.seq)
        return {}
    fields.pop(_OWN_KEY, None)
    return fields


def readable(record: Record) -> Record:
    """A stored record as recall should see it. Format 1 kept a reply's reasoning in its text."""
    if record.role not in _CLASSES:
        return record._replace(role=UNREADABLE)
    if record.role == "assistant" and without_reasoning(record.text) != record.text:
        message, place = to_message(record), (record.session_id, record.turn_id, record.at, record.branch)
        return to_record(message, *place, annotations_of(record))._replace(seq=record.seq)
    return record


def legible(records: Iterable[Record]) -> list[Record]:
    """`readable`, with a warning for each that is not."""
    read = [readable(record) for record in records]
    for record in read:
        if record.role == UNREADABLE:
            logger.warning("Stored message number %d cannot be read, and is left out. Restore a backup.", record.seq)
    return read


def _is_too_deep(encoded: str, value: Any) -> bool:
    if encoded.count("{") + encoded.count("[") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for items in containers for item in items if isinstance(item, dict | list)]
    return bool(level)


def with_text(record: Record, text: str) -> Record:
    """An edited record. Its attachments and tool calls stay; other fields may repeat the old text, and go."""
    old = to_message(record)
    blocks = [] if isinstance(old.content, str) or record.role != "user" else old.content
    attachments = [block for block in blocks if not is_text(block)]
    kept = {
        name: value for name, value in old if name in ("id", "name", "role", "tool_calls", "tool_call_id", "status")
    }
    new = type(old)(content=[{"type": "text", "text": text}, *attachments] if attachments else text, **kept)
    place = (record.session_id, record.turn_id, record.at, record.branch)
    return to_record(new, *place, annotations_of(record)._replace(edited=True))._replace(seq=record.seq)


def annotated(record: Record, annotations: Annotations) -> Record:
    """The record with these annotations in the place of its own."""
    if annotations == annotations_of(record):
        return record
    own = {name: value for name, value in annotations._asdict().items() if value}
    fields = {_OWN_KEY: own, **other_fields(record)} if own else other_fields(record)
    return record._replace(extra=json.dumps(fields, separators=(",", ":")) if fields else "")


def _with_pieces(value: Any) -> Any:
    if isinstance(value, str) and _BETWEEN_HALVES.search(value):
        return {_PIECES_KEY: _BETWEEN_HALVES.split(value)}
    if isinstance(value, dict):
        return {key: _with_pieces(item) for key, item in value.items()}
    return [_with_pieces(item) for item in value] if isinstance(value, list | tuple) else value


def _unwrapped(value: dict[str, Any]) -> Any:
    if value.keys() == {_PIECES_KEY}:
        return "".join(value[_PIECES_KEY])
    return base64.b64decode(value[_BYTES_KEY]) if value.keys() == {_BYTES_KEY} else value


def _is_default(key: str, value: object) -> bool:
    if key in ("content", "artifact"):
        return value is None
    return value is None or (isinstance(value, list | dict) and not value)


def _plain(value: Any) -> Any:
    """A JSON form for the objects that tools and providers attach to messages."""
    if isinstance(value, bytes):
        return {_BYTES_KEY: base64.b64encode(value).decode()}
    if isinstance(value, set | frozenset):
        return list(value)
    return value.model_dump() if hasattr(value, "model_dump") and not isinstance(value, type) else str(value)
