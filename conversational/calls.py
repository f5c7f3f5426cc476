"""Tool calls and their results as the plain text that is searched and shown."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from conversational.digests import number_for
from conversational.inputs import storable
from conversational.messages import other_fields
from conversational.records import ACTION, Record

# What these are given and return would outlast the messages and pins that it repeats.
OWN_TOOLS = frozenset(("search_memory", "pin_fact", "unpin_fact", "forget_memory"))
# Between a call and its result.
ARROW = " → "

_MAX_CALL_CHARS, _MAX_RESULT_CHARS = 4000, 20_000
_ESCAPE_OR_QUOTE = re.compile(r'(?:\\u[0-9a-fA-F]{4}){1,2}|\\[\\"/nrt]|"')
_PASSWORD, _IN_SINGLE_QUOTES = re.compile(r'(?i)((?:pass[a-z]{0,6}|pwd?)": )"([^"\\]{1,200})"'), r"\1'\2'"
_JSON_START = re.compile(r'\s*(?:\[\s*)?(?:\{\s*)?"|\s*\[\s*[\[{]')


class Call(NamedTuple):
    """One of a message's tool calls, and where it stands in that message's `searched_text`."""

    id: str
    start: int
    end: int


def call_text(tool: str, arguments: Mapping[str, Any]) -> str:
    """As in `refund(order: A-17, amount: 20)`. What may be a password stays in quotes, to show where it ends."""
    encoded = json.dumps(arguments, ensure_ascii=False, default=str, skipkeys=True)[1:-1]
    return f"{tool}({unquoted(_PASSWORD.sub(_IN_SINGLE_QUOTES, encoded))})"


def action_text(tool: str, arguments: Mapping[str, Any], result: str) -> str:
    """What is kept of a call."""
    return at_most(call_text(tool, arguments), _MAX_CALL_CHARS) + ARROW + at_most(result)


def at_most(text: str, chars: int = _MAX_RESULT_CHARS) -> str:
    return text if len(text) <= chars else f"{text[: chars * 3 // 4]} […] {text[-chars // 4 :]}"


def unquoted(encoded: str) -> str:
    """Any part of a JSON text, without its quotation marks and escapes. A prompt would have to escape them again."""
    return storable(_ESCAPE_OR_QUOTE.sub(lambda found: "" if found[0] == '"' else json.loads(f'"{found[0]}"'), encoded))


def readable_piece(record: Record, piece: str) -> str:
    """A piece of a record's text as it is searched and shown: `unquoted`, if it is of a result that is JSON."""
    result = record.text.partition(f"){ARROW}")[2] if record.role == ACTION else record.text
    return unquoted(piece) if is_action(record) and _JSON_START.match(result[:200]) else piece


def is_action(record: Record) -> bool:
    """Whether it is a kept action, or a tool's result."""
    return record.role in (ACTION, "tool")


def result_digest(call_id: str | None, result: str) -> str:
    """What tells whether a thread has the result that a kept action was made from."""
    return f"{number_for(f'{call_id}:{len(result)}') & 0xFFFFFFFF:08x}"


def has_failed(record: Record) -> bool:
    return '"error"' in record.extra and other_fields(record).get("status") == "error"


def answered_call(record: Record) -> str:
    """The id of the call that a tool's result answers, or a kept action's `result_digest`."""
    return str(other_fields(record).get("tool_call_id" if record.role == "tool" else "digest"))


def searched_text(record: Record) -> tuple[str, list[Call]]:
    """A record's text, followed by a line for each of its tool calls. A kept action's text opens with its call."""
    text, calls = record.text, []
    if record.role == ACTION and text.startswith(f"{record.name}(") and (end := text.find(f"){ARROW}")) >= 0:
        calls.append(Call("", 0, end + 1))
    if record.role == "assistant" and '"tool_calls"' in record.extra:
        with suppress(TypeError, KeyError):  # Providers and reducers can set the field to anything.
            for call in other_fields(record)["tool_calls"]:
                if call["name"] not in OWN_TOOLS:
                    start = len(text := f"{text}\n")
                    text += call_text(str(call["name"]), call["args"])
                    calls.append(Call(str(call.get("id")), start, len(text)))
    return text, calls


def listed_text(record: Record) -> str:
    """What a table shows of a record."""
    text = searched_text(record)[0]
    if has_failed(record):
        return f"(failed) {text}"
    return text if text == record.text else text.lstrip("\n")
