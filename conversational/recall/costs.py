"""What a message, or a turn, costs in tokens."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from conversational.messages import text_of
from conversational.recall import replay
from conversational.recall.tokens import count_tokens

MESSAGE_TOKENS = 4
# What providers charge for an image varies with its size. This is about one screenshot.
_ATTACHMENT_TOKENS = 800
_ENCODED_CHARS_A_TOKEN = 5
# Less of a text than this is not worth showing.
LEAST_EXCERPT = 12


def _attachment_cost(block: dict[str, Any], stop_above: float) -> int:
    """An image or a link costs the same at any size. A document costs its text, or a guess from its encoded size."""
    strings = list(replay.strings_in(block))
    if "image" in block or "image" in str(block.get("type")):
        return _ATTACHMENT_TOKENS
    tokens = 0
    for _, text in strings:
        is_encoded = isinstance(text, bytes) or " " not in text[:1000]
        tokens += len(text) // _ENCODED_CHARS_A_TOKEN if is_encoded else count_tokens(str(text), stop_above)
    return max(tokens, _ATTACHMENT_TOKENS) if block.get("type") != "text-plain" else tokens


def size_of(message: BaseMessage, stop_above: float) -> int:
    """The part of a message's cost that an excerpt can reduce."""
    attached = sum(_attachment_cost(block, stop_above) for block in replay.attachments_of(message))
    return count_tokens(text_of(message), stop_above) + attached


def whole_cost(turn: Sequence[BaseMessage], stop_above: float) -> int:
    return fixed_cost(turn) + sum(size_of(message, stop_above) for message in turn)


def fixed_cost(turn: Sequence[BaseMessage]) -> int:
    cost = MESSAGE_TOKENS * len(turn)
    for message in turn:
        cost += count_tokens(message.name or "")
        if isinstance(message, AIMessage) and message.tool_calls:
            cost += count_tokens(json.dumps(message.tool_calls, default=str))
    if not isinstance(turn[0], HumanMessage):
        cost += MESSAGE_TOKENS + count_tokens(replay.NO_QUESTION)
    if not isinstance(turn[-1], AIMessage):
        cost += MESSAGE_TOKENS + count_tokens(replay.NO_REPLY)
    return cost


def fair_share(budget: float) -> float:
    """No message is cut below this to make room for older ones."""
    return max(budget / 4, LEAST_EXCERPT)


def least_cost(turn: Sequence[BaseMessage], budget: int) -> int:
    share = fair_share(budget)
    return fixed_cost(turn) + sum(int(min(size_of(message, share), share)) for message in turn)
