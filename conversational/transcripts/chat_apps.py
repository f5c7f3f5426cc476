"""One conversation of ChatGPT, Claude, LibreChat or ShareGPT. Where it is a tree, only what the user last saw."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from conversational.transcripts.fields import Fields, Warn, lowered, made_up_id, objects_in, text_in

# ChatGPT marks citations and widgets with characters of Unicode's private area.
_MARK = re.compile("\ue200([^\ue200\ue201]*)\ue201|[\ue200-\ue206]")
# Claude's export has this in place of thinking and tool calls.
_PLACEHOLDER = re.compile(r"(?:```\s{0,4})?This block is not supported on your current device yet\.(?:\s{0,4}```)?\n*")
_NO_PARENT = "00000000-"


def is_chatgpt(fields: Fields) -> bool:
    nodes = objects_in(list(fields["mapping"].values())) if isinstance(fields.get("mapping"), dict) else []
    return any("author" in message for node in nodes for message in objects_in([node.get("message")]))


def is_claude(fields: Fields) -> bool:
    return any("sender" in message for message in objects_in(fields.get("chat_messages")))


def is_librechat(fields: Fields) -> bool:
    messages = objects_in(fields.get("messagestree") or fields.get("messages"))
    return any("iscreatedbyuser" in message and "role" not in message for message in messages)


def is_sharegpt(fields: Fields) -> bool:
    return any(
        message.keys() & {"from", "role"} and message.keys() & {"value", "content"}
        for message in objects_in(fields.get("conversations"))
    )


def is_empty(fields: Fields) -> bool:
    """Whether it may be a conversation of one of these, with no messages."""
    nodes = objects_in(list(fields["mapping"].values())) if isinstance(fields.get("mapping"), dict) else []
    holders = [fields[name] for name in ("chat_messages", "conversations", "messagestree") if name in fields]
    if holders or "mapping" in fields:
        return not any(holders) and not any(node.get("message") for node in nodes)
    return "title" in fields and fields.keys().isdisjoint(("role", "messages", "content"))


def read_chatgpt(conversation: Fields, warn: Warn) -> Iterator[Fields]:
    """Without tool traffic and hidden messages."""
    if conversation.get("is_do_not_remember"):
        warn("a conversation that is marked as not to be remembered")
        return
    path = _chatgpt_branch(conversation["mapping"], conversation.get("current_node"))
    session_id = conversation.get("conversation_id") or conversation.get("id")
    session_id = session_id or made_up_id("chatgpt", (conversation.get("title"), path[:2]))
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


def read_claude(conversation: Fields, warn: Warn) -> Iterator[Fields]:
    messages = [lowered(message) for message in conversation["chat_messages"]]
    session_id, at = conversation.get("uuid") or made_up_id("claude", messages[:2]), conversation.get("created_at")
    for message in _branch(messages, "uuid", "parent_message_uuid", conversation.get("current_leaf_message_uuid")):
        at = message.get("created_at") or at
        blocks = message["content"] if isinstance(message.get("content"), list) else []
        text = text_in(blocks) or message.get("text") or ""
        text = _PLACEHOLDER.sub("", text).strip() if _PLACEHOLDER.search(text) else text
        yield {
            "role": message["sender"],
            "content": text,
            "id": message.get("uuid"),
            "at": at,
            "session_id": session_id,
        }


def read_librechat(conversation: Fields, warn: Warn) -> Iterator[Fields]:
    messages, waiting = [], objects_in(conversation.get("messagestree") or conversation["messages"])[::-1]
    while waiting:
        messages.append(message := waiting.pop())
        waiting += objects_in(message.pop("children", None))[::-1]
    session_id = conversation.get("conversationid") or made_up_id("librechat", messages[:2])
    at = next(filter(None, (message.get("createdat") for message in messages)), None)
    for message in _branch(messages, "messageid", "parentmessageid", None):
        at, role = message.get("createdat") or at, "user" if message["iscreatedbyuser"] else "assistant"
        text = "" if message.get("error") else text_in(message.get("content")) or message.get("text") or ""
        yield {"role": role, "content": text, "id": message.get("messageid"), "at": at, "session_id": session_id}


def read_sharegpt(conversation: Fields, warn: Warn) -> Iterator[Fields]:
    messages = [lowered(message) for message in conversation["conversations"]]
    session_id = conversation.get("id")
    if session_id in (None, ""):
        session_id = made_up_id("sharegpt", messages[:2])
    for message in messages:
        role, text = message.get("from") or message["role"], message.get("value") or message.get("content") or ""
        yield {"role": role, "content": text, "at": conversation.get("created_at"), "session_id": session_id}


def _branch(messages: list[Fields], id_key: str, parent_key: str, leaf: str | None) -> list[Fields]:
    """The way to `leaf`, or to the last message. One whose parent is unknown follows the one before it in the file."""
    places = {message.get(id_key): place for place, message in enumerate(messages) if message.get(id_key)}
    is_a_tree = any(message.get(parent_key) in places for message in messages)
    path: dict[int, Fields] = {}
    place = places.get(leaf, len(messages) - 1) if is_a_tree else len(messages) - 1
    while place >= 0 and place not in path:
        path[place] = message = messages[place]
        parent = message.get(parent_key)
        is_root = is_a_tree and parent_key in message and (parent or _NO_PARENT).startswith(_NO_PARENT)
        place = places.get(parent, -1 if is_root else place - 1)
    return list(reversed(path.values()))


def _chatgpt_branch(mapping: dict[str, Any], node_id: str | None) -> list[tuple[str, dict[str, Any]]]:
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


def _words_of_mark(mark: re.Match[str]) -> str:
    """A mark for a link, a place or a product stands in the sentence for its name."""
    kind, _, rest = (mark[1] or "").partition("\ue202")
    if kind in ("url", "video"):
        return rest.partition("\ue202")[0]
    try:
        return str(json.loads(rest)[1]) if kind.endswith(("entity", "product")) else ""
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
