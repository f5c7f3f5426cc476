"""Ask the model for notes for one JSON object, and tell apart the ways in which that fails."""

from __future__ import annotations

import contextvars
import re
from contextlib import suppress
from typing import Any

import json_repair
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableSerializable
from langsmith import tracing_context

from conversational.embedders.base import as_rate_limit
from conversational.errors import ConversationalError, InvalidInputError, RateLimitedError, describe
from conversational.messages import text_of

MODEL_SECONDS = 180.0

_MAX_REPLY_CHARS = 100_000
# By name, these providers' own defaults are too small for a batch, or have no time-out.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bedrock": {"max_tokens": 4096},
    "bedrock_converse": {"max_tokens": 4096},
    "ollama": {"num_ctx": 16384, "client_kwargs": {"timeout": MODEL_SECONDS}},
    **{name: {"timeout": MODEL_SECONDS} for name in ("google_genai", "groq", "deepseek", "xai", "together")},
}
_CUT = re.compile(r"length|max_(?:output_)?tokens|model_context_window_exceeded", re.IGNORECASE)
_REFUSED = re.compile(r"content.?(?:filter|policy|management)|refusal|safety|prohibited|guardrail", re.IGNORECASE)
_TOO_LONG = re.compile(
    r"context.?(?:length|window|overflow|size)|too (?:long|large|many tokens)|LengthFinishReason|token limit",
    re.IGNORECASE,
)
_UNREACHABLE = re.compile("Timeout|Connect|Overloaded|Unavailable")
_NO_STRUCTURE = re.compile("response_format|json_schema|output_(?:config|format)|structured output", re.IGNORECASE)
_END_OF_REASONING = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]", re.IGNORECASE)


class TooLongError(ConversationalError):
    """The request does not fit the model's context, or the reply its limit."""


class RefusedError(ConversationalError):
    """The provider will not take this content."""


class OutageError(ConversationalError):
    """No request would have passed."""


class NonsenseError(ConversationalError):
    """The reply is not what was asked for."""

    def __init__(self) -> None:
        super().__init__("The reply is not the JSON that was asked for. Try a more capable model.")


class NoteModel:
    """`instructions` are the application's, and are added to every request."""

    def __init__(self, model: BaseChatModel | str, instructions: str | None) -> None:
        if not isinstance(instructions, str | None):
            raise InvalidInputError("notes_instructions must be a string.")
        self._model, self._instructions = _opened(model), instructions
        self._is_structured = bool((getattr(self._model, "profile", None) or {}).get("structured_output"))

    def ask(self, task: str, data: str, schema: dict[str, Any]) -> dict[str, Any]:
        """In a context of its own, so that no turn's stream or trace sees it."""
        added = f"\n\nThe application adds:\n{self._instructions}" if self._instructions else ""
        messages = [SystemMessage(task + added), HumanMessage(data)]
        try:
            reply = contextvars.Context().run(self._invoke, messages, schema)
        except Exception as error:  # Each provider has its own.
            if self._is_structured and _status_of(error) in (400, 422) and _NO_STRUCTURE.search(str(error)):
                self._is_structured = False  # A gateway may offer less than the model does.
                return self.ask(task, data, schema)
            raise _classified(error) from None
        return _object_in(reply, schema["required"][0])

    def _invoke(self, messages: list[BaseMessage], schema: dict[str, Any]) -> Any:
        model: Any = _prepared(self._model)
        with tracing_context(enabled=False):
            if self._is_structured and isinstance(model, BaseChatModel):
                try:
                    structured = model.with_structured_output(schema, method="json_schema", include_raw=True)
                except (ValueError, TypeError, NotImplementedError):
                    self._is_structured = False
                else:
                    output: Any = structured.invoke(messages)
                    return output["raw"]
            return model.invoke(messages)


def object_schema(title: str | None = None, **properties: Any) -> dict[str, Any]:
    """In the strict form that providers ask for."""
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"title": title, "description": title, **schema} if title else schema


def _opened(model: BaseChatModel | str) -> Runnable[Any, Any]:
    if isinstance(model, Runnable):
        return model
    if not isinstance(model, str):
        raise InvalidInputError("notes must be a LangChain chat model, or a name such as 'openai:gpt-4.1-mini'.")
    from langchain.chat_models import init_chat_model

    try:
        opened: Runnable[Any, Any] = init_chat_model(model, **_SETTINGS.get(model.partition(":")[0], {}))
    except Exception as error:  # Each provider has its own.
        raise InvalidInputError(
            f"The model for notes could not be set up ({describe(error)}). Write provider:model, install that "
            "provider's LangChain package, and set its key."
        ) from error
    return opened


def _prepared(model: Any) -> Any:
    """With a time-out, and past any cache, where a bad reply would be replayed and `forget` could not reach."""
    changes: dict[str, Any] = {}
    if isinstance(model, BaseChatModel):
        if model.cache or (model.cache is None and get_llm_cache() is not None):
            changes["cache"] = False
        # OpenAI's and Anthropic's clients take one with each request.
        has_none = any(getattr(model, name, 0) is None for name in ("request_timeout", "default_request_timeout"))
        if has_none and _takes_a_timeout(model):
            changes["model_kwargs"] = {"timeout": MODEL_SECONDS, **vars(model)["model_kwargs"]}
    elif isinstance(model, RunnableSerializable):  # As `with_retry`, `with_fallbacks` and `|` make them.
        fields = vars(model)
        changes = {name: _prepared(fields[name]) for name in ("bound", "runnable", "first", "last") if name in fields}
        changes |= {name: list(map(_prepared, fields[name])) for name in ("fallbacks", "middle") if name in fields}
    return model.model_copy(update=changes) if changes else model


def _takes_a_timeout(model: BaseChatModel) -> bool:
    return not {"BaseChatOpenAI", "ChatAnthropic"}.isdisjoint(kind.__name__ for kind in type(model).__mro__)


def _status_of(error: Exception) -> object:
    return getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)


def _classified(error: Exception) -> Exception:
    """A provider's message can quote the request, so it is read here and goes no further."""
    said, status, name = f"{type(error).__name__} {str(error)[:2000]}", _status_of(error), type(error).__name__
    if limit := as_rate_limit("", error):
        return RateLimitedError("The model for notes is over its rate limit, so all notes wait.", limit.retry_after)
    if status == 413 or _TOO_LONG.search(said):
        return TooLongError("A request for notes, or its reply, is too long for the model.")
    if (
        status in (401, 402, 403, 404, 408, 429)
        or (isinstance(status, int) and status >= 500)
        or _UNREACHABLE.search(name)
    ):
        return OutageError(f"The model for notes failed with {name}. Check its name, its key and its server.")
    if _REFUSED.search(said):
        return RefusedError(f"The model for notes refused the content, with {name}.")
    return ConversationalError(f"The model for notes failed with {name}.")


def _object_in(reply: Any, key: str) -> dict[str, Any]:
    """The last object with this key, after any reasoning."""
    reply = reply if isinstance(reply, AIMessage) else AIMessage(str(getattr(reply, "content", reply)))
    metadata = reply.response_metadata
    ending = str(
        [
            metadata.get(name)
            for name in ("finish_reason", "stop_reason", "stopReason", "done_reason", "incomplete_details")
        ]
    )
    has_refusal = any(isinstance(block, dict) and block.get("type") == "refusal" for block in reply.content)
    if _REFUSED.search(ending) or reply.additional_kwargs.get("refusal") or has_refusal:
        raise RefusedError("The model for notes refused the content.")
    if _CUT.search(ending):
        raise TooLongError("The model's reply was cut at its limit. Raise its max_tokens.")
    found: Any = [call["args"] for call in reply.tool_calls]
    text = text_of(reply)[:_MAX_REPLY_CHARS].strip()
    with suppress(ValueError, RecursionError):
        text = text if text.startswith(("{", "```")) else _END_OF_REASONING.split(text)[-1]
        if not found and text.count("{") > text.count("}") and f'"{key}"' in text and not text.endswith(("}", "`")):
            raise TooLongError("The model's reply stops in the middle. Raise its max_tokens.")
        found = found or json_repair.loads(text)
    objects = [item for item in (found if isinstance(found, list) else [found]) if isinstance(item, dict)]
    if not objects:
        raise NonsenseError
    return next((item for item in reversed(objects) if key in item), objects[-1])
