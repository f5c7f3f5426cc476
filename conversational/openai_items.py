"""The objects of OpenAI's Chat Completions and Responses APIs, as dicts that LangChain reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

# Stands for an item that is no part of the conversation.
UNSAID = object()


def is_of_the_sdk(value: object) -> bool:
    is_a_model = hasattr(value, "model_dump") and not isinstance(value, BaseMessage)
    return is_a_model and (hasattr(value, "role") or _type_of(value) in ("function_call", "reasoning"))


def plain(item: Any) -> Any:
    """What was said, and no more. Anything that is not OpenAI's comes back as it is."""
    kind = _type_of(item)
    # The others are a provider's own tools, such as `web_search_call`, which have no result.
    if kind == "reasoning" or (kind.endswith("_call") and kind != "function_call" and hasattr(item, "model_dump")):
        return UNSAID
    fields = item.model_dump(mode="json", exclude_none=True) if is_of_the_sdk(item) else item
    if kind == "function_call":
        function = {"name": fields.get("name"), "arguments": fields.get("arguments")}
        return {"role": "assistant", "content": "", "tool_calls": [{"id": fields.get("call_id"), "function": function}]}
    if kind == "function_call_output" and isinstance(fields, Mapping):
        return {"role": "tool", "content": fields.get("output"), "tool_call_id": fields.get("call_id")}
    if not is_of_the_sdk(item):
        return item
    content = fields.get("content") or fields.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or part.get("refusal") or "" for part in content)
    return {"role": fields["role"], "content": content, "tool_calls": fields.get("tool_calls")}


def joined(last: BaseMessage, item: object, message: BaseMessage) -> AIMessage | None:
    """The Responses API gives each of a reply's parallel calls as an item. None unless this is one after the first."""
    if _type_of(item) == "function_call" and isinstance(last, AIMessage) and last.tool_calls:
        return last.model_copy(update={"tool_calls": [*last.tool_calls, *getattr(message, "tool_calls", ())]})
    return None


def _type_of(item: object) -> str:
    return str(item.get("type") if isinstance(item, Mapping) else getattr(item, "type", None))
