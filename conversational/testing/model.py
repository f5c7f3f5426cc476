"""A stand-in for a language model. It is not one: it knows nothing, and can only quote its prompt."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field

from conversational.messages import text_of
from conversational.recall.terms import terms_in

_LINE_OF_QUOTATIONS = re.compile(r'^- .*?: ((?:\(asked )?".*")', re.MULTILINE)
_QUOTATION = re.compile(r'"(?:[^"\\]|\\.)*"')


def _terms(text: str) -> set[str]:
    return set(terms_in(text))


def quote_prompt(messages: Sequence[BaseMessage]) -> str:
    """Answer a question with the user's statement, in this prompt, that shares most words with it."""
    *earlier, last = messages
    if isinstance(last, ToolMessage):
        return f"The tool says: {text_of(last)}"
    if "?" not in text_of(last):
        return "Noted."
    statements = []
    for text in (text_of(message) for message in earlier if not isinstance(message, AIMessage | ToolMessage)):
        lines = _LINE_OF_QUOTATIONS.findall(text)
        statements += [json.loads(found, strict=False) for line in lines for found in _QUOTATION.findall(line)] or [
            text
        ]
    asked = _terms(text_of(last))
    related = [text for text in statements if "?" not in text and asked & _terms(text)]
    if not related:
        return "Nothing in my prompt answers that."
    return f'My prompt says: "{max(reversed(related), key=lambda text: len(asked & _terms(text)))}"'


class StandInModel(BaseChatModel):
    """Replies with `reply(messages)`, a string or an `AIMessage`, and keeps every prompt in `prompts`.

    It streams word by word, and accepts tools, which it calls only if `reply` says so.
    """

    reply: Callable[[list[BaseMessage]], str | AIMessage] = quote_prompt
    prompts: list[list[BaseMessage]] = Field(default_factory=list, exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "stand-in"

    def bind_tools(self, tools: Sequence[Any], *, tool_choice: str | None = None, **kwargs: Any) -> StandInModel:
        return self

    def _answer(self, messages: list[BaseMessage]) -> AIMessage:
        self.prompts.append(list(messages))
        answer = self.reply(messages)
        return AIMessage(answer) if isinstance(answer, str) else answer.model_copy()

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._answer(messages))])

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        answer = self._answer(messages)
        words: list[Any] = (
            re.findall(r"\s*\S+|\s+", answer.content) if isinstance(answer.content, str) else [answer.content]
        )
        for word in words[:-1]:
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        last = AIMessageChunk(content=words[-1] if words else "", tool_calls=answer.tool_calls, chunk_position="last")
        yield ChatGenerationChunk(message=last)
