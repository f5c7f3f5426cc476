"""Earlier messages in a form that every provider accepts."""

from __future__ import annotations

import base64
import binascii
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from conversational.inputs import storable
from conversational.messages import is_text, text_of, whole_pairs
from conversational.recall.passages import is_search_result

NO_QUESTION, NO_REPLY, ATTACHMENT = "(no message)", "(no reply)", "[attachment]"
NO_QUOTATIONS = "(These results are no longer shown. Search again if you need them.)"
PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_THINKING = ("thinking", "redacted_thinking", "reasoning_content")


def replayed(history: Sequence[BaseMessage], next_is_user: bool = True) -> list[BaseMessage]:
    """Copies from a user message on, alternating, with no provider's ids, cache marks or reasoning."""
    messages: list[BaseMessage] = []
    for original in _with_own_call_ids(whole_pairs(history)):
        message = _plain_copy(original)
        if not message.content and not getattr(message, "tool_calls", None):
            continue
        if not messages and not isinstance(message, HumanMessage):
            messages.append(HumanMessage(NO_QUESTION))
        if messages and isinstance(message, HumanMessage) and isinstance(messages[-1], ToolMessage):
            messages.append(AIMessage(NO_REPLY))
        if messages and messages[-1].type == message.type != "tool":
            message = _joined(messages.pop(), message)
        messages.append(message)
    if messages and next_is_user and not isinstance(messages[-1], AIMessage):
        messages.append(AIMessage(NO_REPLY))
    return messages


def _with_own_call_ids(pairs: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
    """Some servers give each reply's calls the same ids, and providers refuse an id twice, the running turn's too."""
    waiting: list[str] = []
    for position, message in enumerate(pairs):
        if isinstance(message, AIMessage) and message.tool_calls:
            # Nine letters and digits, which is all that Mistral takes. A stored message gets the same on each turn.
            seeds = [ascii((message.id or position, number)) for number in range(len(message.tool_calls))]
            waiting = [hashlib.sha256(seed.encode()).hexdigest()[:9] for seed in seeds]
            calls = [{**call, "id": new} for call, new in zip(message.tool_calls, waiting, strict=True)]
            message = message.model_copy(update={"tool_calls": calls})
        elif isinstance(message, ToolMessage):
            message = message.model_copy(update={"tool_call_id": waiting.pop(0)})
        yield message


def without_quotations(message: BaseMessage) -> BaseMessage:
    """Empty a result of `search_memory`, whose copies of other messages would outlast them. Others are as they were."""
    if isinstance(message, ToolMessage) and is_search_result("tool", text_of(message)):
        return message.model_copy(update={"content": NO_QUOTATIONS, "artifact": None})
    return message


def chains_responses(message: BaseMessage) -> bool:
    """With OpenAI's `use_previous_response_id`, nothing before such a reply is sent."""
    return str(message.response_metadata.get("id")).startswith("resp_")


def attachments_of(message: BaseMessage) -> list[dict[str, Any]]:
    """The images and files in a user's message."""
    if isinstance(message.content, str) or not isinstance(message, HumanMessage):
        return []
    return [
        block for block in message.content if isinstance(block, dict) and not is_text(block) and not _is_mark(block)
    ]


def without_attachments(message: BaseMessage) -> BaseMessage:
    return message.model_copy(update={"content": f"{text_of(message)} {ATTACHMENT}".strip()})


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str | bytes]]:
    """Each string of a content block, with the key that it is under."""
    if isinstance(value, str | bytes):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from strings_in(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, key)


def is_link(block: dict[str, Any]) -> bool:
    return any(key.endswith("url") and text[:4] == "http" for key, text in strings_in(block))


def with_texts(message: BaseMessage, change: Callable[[str], str]) -> BaseMessage:
    """A copy with `change` applied to each of its texts."""
    if isinstance(message.content, str):
        return message.model_copy(update={"content": change(message.content)})
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in message.content]
    changed = [{**b, "text": change(b["text"])} if isinstance(b.get("text"), str) else b for b in blocks]
    return message.model_copy(update={"content": changed})


def without_signed_thinking(message: BaseMessage) -> BaseMessage:
    """Claude signs its thinking together with all that precedes it, and refuses it once that has changed.

    The same object is returned if it has none. OpenAI's reasoning items stay: a reply is refused without its item.
    """
    if isinstance(message.content, str) or not any(map(_is_signed, message.content)):
        return message
    content = [block for block in message.content if not _is_signed(block)]
    return message.model_copy(update={"content": content or ("" if getattr(message, "tool_calls", None) else NO_REPLY)})


def _is_signed(block: str | dict[str, Any]) -> bool:
    if isinstance(block, str):
        return False
    if block.get("type") == "non_standard":
        return _is_signed(block.get("value", ""))
    has_signature = "signature" in block or "signature" in block.get("extras", ())
    return block.get("type") in _THINKING or (block.get("type") == "reasoning" and has_signature)


def _is_mark(block: dict[str, Any]) -> bool:
    return "cachePoint" in block


def _plain_copy(message: BaseMessage) -> BaseMessage:
    name = message.name if message.name and PLAIN_NAME.fullmatch(message.name) else None
    text = storable(text_of(message))
    text = "" if text.isspace() else text
    if isinstance(message, AIMessage):
        return AIMessage(text, name=name, tool_calls=message.tool_calls)
    if isinstance(message, ToolMessage):
        return ToolMessage(text or NO_REPLY, name=name, tool_call_id=message.tool_call_id, status=message.status)
    if not attachments_of(message):
        return HumanMessage(text, name=name)
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in message.content]
    kept = [block for block in blocks if not _is_mark(block) and (not is_text(block) or block["text"].strip())]
    return HumanMessage([_plain_block(block, message.id or "") for block in kept], name=name)


def _plain_block(block: dict[str, Any], message_id: str) -> dict[str, Any]:
    plain = {key: value for key, value in block.items() if key != "cache_control"}
    if isinstance(extras := plain.get("extras"), dict):
        plain["extras"] = {key: value for key, value in extras.items() if key != "cache_control"}
    # Bedrock refuses two documents of one name, and the user may send this one again.
    suffix = f" (earlier {re.sub('[^A-Za-z0-9]', '', message_id)[-6:]})"
    if plain.get("type") == "file" and isinstance(plain.get("name"), str):
        plain["name"] += suffix
    for kind in ("image", "document", "video"):
        if isinstance(part := plain.get(kind), dict):
            plain[kind] = part = dict(part)
            if kind == "document" and isinstance(part.get("name"), str):
                part["name"] += suffix
            with suppress(KeyError, TypeError, binascii.Error):
                if isinstance(data := part["source"]["bytes"], str):  # As format 1 stored them.
                    part["source"] = {**part["source"], "bytes": base64.b64decode(data)}
    return plain


def _joined(first: BaseMessage, second: BaseMessage) -> BaseMessage:
    if isinstance(first.content, str) and isinstance(second.content, str):
        content: object = "\n\n".join(filter(None, (first.content, second.content)))
    else:
        content = [*_as_blocks(first), *_as_blocks(second)]
    return second.model_copy(update={"content": content, "name": second.name if first.name == second.name else None})


def _as_blocks(message: BaseMessage) -> list[object]:
    return [{"type": "text", "text": message.content}] if isinstance(message.content, str) else list(message.content)
