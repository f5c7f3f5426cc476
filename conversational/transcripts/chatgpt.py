"""A conversation from ChatGPT's `conversations.json`, as plain messages."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

from conversational.errors import InvalidInputError


def chatgpt_messages(conversation: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What the user saw: the branch that ends at `current_node`, without system, tool and hidden messages."""
    try:
        path = _current_branch(conversation["mapping"], conversation.get("current_node"))
        session_id = conversation.get("conversation_id") or conversation.get("id")
        session_id = (
            session_id
            or f"chatgpt-{hashlib.sha256(ascii((conversation.get('title'), path[:2])).encode()).hexdigest()[:16]}"
        )
        at = conversation.get("create_time")
        for node_id, message in path:
            at = message.get("create_time") or at
            role = str(message["author"]["role"]).lower()
            hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
            parts = (message.get("content") or {}).get("parts") or []
            texts = [
                part.get("text") if isinstance(part, dict) else part
                for part in ([parts] if isinstance(parts, str) else parts)
            ]
            text = "\n".join(part for part in texts if isinstance(part, str) and part)
            if (
                role in ("user", "assistant")
                and text.strip()
                and not hidden
                and message.get("recipient") in (None, "all")
            ):
                yield {
                    "role": role,
                    "content": text,
                    "id": message.get("id") or node_id,
                    "at": at,
                    "session_id": session_id,
                }
    except (LookupError, TypeError, AttributeError):
        raise InvalidInputError(
            "This ChatGPT conversation has a damaged `mapping`. Remove it, or export again."
        ) from None


def _current_branch(mapping: dict[str, Any], node_id: str | None) -> list[tuple[str, dict[str, Any]]]:
    if node_id is None and mapping:
        parents = {node.get("parent") for node in mapping.values()}
        node_id = [name for name in mapping if name not in parents][-1]
    path: dict[str, Any] = {}
    while node_id:
        if node_id in path:
            raise KeyError(node_id)
        path[node_id] = mapping[node_id].get("message")
        node_id = mapping[node_id].get("parent")
    return [(name, message) for name, message in reversed(path.items()) if message]
