"""A conversation from ChatGPT's or Claude's export, or in ShareGPT's format, as plain messages."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from conversational.errors import InvalidInputError

Message = dict[str, Any]
# Called with what is being left out, and why.
Warn = Callable[[str], None]

ROLES = {"human": "user", "ai": "assistant", "bot": "assistant", "model": "assistant", "gpt": "assistant"}
ROLES |= dict.fromkeys(("chatgpt", "bard", "bing", "claude"), "assistant")
_NOT_SPEECH = ("system", "developer", "tool", "function", "function_call", "observation")
# ChatGPT marks citations and widgets with characters of Unicode's private area.
_MARK = re.compile("\ue200([^\ue200\ue201]*)\ue201|[\ue200-\ue206]")


def lowered(value: Any) -> dict[str, Any]:
    return {str(key).strip().lower(): item for key, item in value.items()}


def exported_messages(fields: dict[str, Any], warn: Warn) -> list[Message] | None:
    """None if these fields, whose keys are in lower case, are not a conversation in one of these formats."""
    if "chat_messages" in fields:
        name, reader = "Claude", _claude
    elif "conversations" in fields:
        name, reader = "ShareGPT", _sharegpt
    elif "mapping" in fields or ("title" in fields and fields.keys().isdisjoint(("role", "messages", "content"))):
        name, reader = "ChatGPT", _chatgpt
    else:
        return None
    try:
        return [message for message in reader(fields, warn) if _is_speech(message, warn)]
    except (LookupError, TypeError, AttributeError):
        part = {"ChatGPT": "mapping", "Claude": "chat_messages", "ShareGPT": "conversations"}[name]
        raise InvalidInputError(
            f"This {name} conversation has a damaged `{part}`. Remove it, or export again."
        ) from None


def _is_speech(message: Message, warn: Warn) -> bool:
    role = str(message["role"]).strip().lower()
    message["role"] = role = ROLES.get(role, role)
    if not message["content"].strip() or role in _NOT_SPEECH:
        return False
    if role not in ("user", "assistant"):
        warn(f"a message whose role, {role[:30]!r}, is neither user nor assistant")
    return role in ("user", "assistant")


def _claude(conversation: dict[str, Any], warn: Warn) -> Iterator[Message]:
    messages = [lowered(message) for message in conversation["chat_messages"] or ()]
    session_id, at = conversation.get("uuid") or _made_up_id("claude", messages[:2]), conversation.get("created_at")
    for message in messages:
        at = message.get("created_at") or at
        # Where there are blocks, `text` also has placeholders for the thinking and the tool calls.
        content = message.get("content")
        blocks = [lowered(block) for block in content] if isinstance(content, list) else []
        texts = [block.get("text") or "" for block in blocks if str(block.get("type")).lower() == "text"]
        text = "\n".join(filter(str.strip, texts)) or message.get("text") or ""
        yield {
            "role": message["sender"],
            "content": text,
            "id": message.get("uuid"),
            "at": at,
            "session_id": session_id,
        }


def _sharegpt(conversation: dict[str, Any], warn: Warn) -> Iterator[Message]:
    messages = [lowered(message) for message in conversation["conversations"] or ()]
    session_id = conversation.get("id")
    if session_id in (None, ""):
        session_id = _made_up_id("sharegpt", messages[:2])
    for message in messages:
        role, text = message.get("from") or message["role"], message.get("value") or message.get("content") or ""
        yield {"role": role, "content": text, "at": conversation.get("created_at"), "session_id": session_id}


def _chatgpt(conversation: dict[str, Any], warn: Warn) -> Iterator[Message]:
    """What the user saw: the branch that ends at `current_node`, without tool traffic and hidden messages."""
    if not conversation.get("mapping"):
        warn("a conversation that has no `mapping` of messages")
        return
    path = _current_branch(conversation["mapping"], conversation.get("current_node"))
    session_id = conversation.get("conversation_id") or conversation.get("id")
    session_id = session_id or _made_up_id("chatgpt", (conversation.get("title"), path[:2]))
    at = conversation.get("create_time")
    for node_id, raw in path:
        message = lowered(raw)
        at = message.get("create_time") or at
        hidden = lowered(message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
        if hidden or str(message.get("recipient") or "all").strip().lower() != "all":
            continue
        parts = lowered(message.get("content") or {}).get("parts") or []
        parts = [parts] if isinstance(parts, str) else parts
        texts = [lowered(part).get("text") if isinstance(part, dict) else part for part in parts]
        text = _MARK.sub(_words_of_mark, "\n".join(part for part in texts if isinstance(part, str) and part))
        role, message_id = lowered(message["author"])["role"], message.get("id") or node_id
        yield {"role": role, "content": text, "id": message_id, "at": at, "session_id": session_id}


def _words_of_mark(mark: re.Match[str]) -> str:
    """A mark for a place or a person stands in the sentence for its name."""
    kind, _, rest = (mark[1] or "").partition("\ue202")
    try:
        return str(json.loads(rest)[1]) if kind == "entity" else ""
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _current_branch(mapping: dict[str, Any], node_id: str | None) -> list[tuple[str, dict[str, Any]]]:
    nodes = {name: lowered(node) for name, node in mapping.items()}
    if node_id is None:
        parents = {node.get("parent") for node in nodes.values()}
        node_id = [name for name in nodes if name not in parents][-1]
    path: dict[str, Any] = {}
    while node_id:
        if node_id in path:
            raise KeyError(node_id)
        path[node_id] = nodes[node_id].get("message")
        node_id = nodes[node_id].get("parent")
    return [(name, message) for name, message in reversed(path.items()) if message]


def _made_up_id(prefix: str, opening: object) -> str:
    return f"{prefix}-{hashlib.sha256(ascii(opening).encode()).hexdigest()[:16]}"
