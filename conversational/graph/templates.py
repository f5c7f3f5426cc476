"""`recall_prompt`: a system prompt with places for the turn's memory."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from string import Formatter
from typing import Any, ClassVar

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.prompt_values import ChatPromptValue
from langchain_core.prompts import BaseChatPromptTemplate

from conversational.errors import InvalidInputError
from conversational.graph.state import fields_of
from conversational.graph.turn import current_recall
from conversational.inputs import suggestion
from conversational.messages import as_messages
from conversational.recall import prompt
from conversational.records import Recall

_NOTHING = "(none)"
_PLACES: dict[str, Callable[[Recall], list[str]]] = {
    "_mem.chat_history.history": lambda recall: prompt.history_lines(recall.history),
    "_mem.chat_history.relevant": lambda recall: prompt.hit_lines(recall.relevant),
    "_mem.pinned": lambda recall: [prompt.pin_line(pin) for pin in recall.pinned],
    "_mem.profile": lambda recall: prompt.profile_lines(recall.profile),
    "_mem.actions": lambda recall: prompt.hit_lines(recall.actions),
    "_mem.shared": lambda recall: prompt.shared_lines(recall.shared),
}


class RecallPrompt(BaseChatPromptTemplate, AgentMiddleware):  # type: ignore[misc]
    """Both a LangChain chat prompt and middleware for `create_agent`."""

    template: str
    state_schema: ClassVar[Any] = AgentState  # type: ignore[misc]
    tools: ClassVar[Any] = ()  # type: ignore[misc]
    transformers: ClassVar[Any] = ()  # type: ignore[misc]

    def format(self, **kwargs: Any) -> str:
        """The filled template. It is filled in one pass, so braces in recalled text are never expanded."""
        recall, values, parts = current_recall(), self._merge_partial_and_user_variables(**kwargs), []
        for literal, place, spec, _ in Formatter().parse(self.template):
            parts.append(literal)
            if place in _PLACES:
                parts.append("\n".join(_PLACES[place](recall)) or _NOTHING)
            elif place in values:
                parts.append(format(values[place], spec or ""))
            elif place is not None:
                raise InvalidInputError(
                    f"The prompt needs {place!r}. Put it in the input or the state, or use .partial()."
                )
        return "".join(parts)

    def format_messages(self, **kwargs: Any) -> list[BaseMessage]:
        return [SystemMessage(self.format(**kwargs))]

    def format_prompt(self, **kwargs: Any) -> ChatPromptValue:
        """Used by itself, it is followed by the input's `messages`."""
        return ChatPromptValue(messages=self.format_messages(**kwargs) + as_messages(kwargs.get("messages", [])))

    async def aformat_prompt(self, **kwargs: Any) -> ChatPromptValue:
        return self.format_prompt(**kwargs)

    def _added_to(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        values: Mapping[str, Any] = {**fields_of(request.runtime.context), **request.state}
        text, own = self.format(**values), request.system_message
        if own is None:
            return request.override(system_message=SystemMessage(text))
        content = (
            f"{own.content}\n\n{text}"
            if isinstance(own.content, str)
            else [*own.content, {"type": "text", "text": text}]
        )
        return request.override(system_message=own.model_copy(update={"content": content}))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._added_to(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(self._added_to(request))


def recall_prompt(template: str) -> RecallPrompt:
    """A system prompt that fills `{_mem.chat_history.history}`, `{_mem.chat_history.relevant}`, `{_mem.pinned}`,
    `{_mem.profile}`, `{_mem.actions}` and `{_mem.shared}`.

    Pipe it into a model, put it in a `ChatPromptTemplate`, or list it in `create_agent(middleware=[...])`.
    Any other `{name}` is filled from the input.
    """
    try:
        places = [place for _, place, _, _ in Formatter().parse(template) if place is not None and place not in _PLACES]
    except (ValueError, TypeError):
        raise InvalidInputError(
            "The template must be a string with matched braces. Write {{ and }} for literal ones."
        ) from None
    for place in places:
        if place.startswith("_mem") or not place.isidentifier():
            raise InvalidInputError(
                f"The template cannot fill {{{place}}}. {suggestion(place, _PLACES)} "
                "Write {{ and }} for literal braces."
            )
    return RecallPrompt(name="recall_prompt", template=template, input_variables=sorted(set(places)))
