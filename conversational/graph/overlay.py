"""Recalled messages, laid over a node's view of the state and lifted off what it writes."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    convert_to_openai_messages,
)
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send

from conversational.graph.exchange import Keyed, latest_request
from conversational.graph.state import fields_of, with_fields
from conversational.messages import as_message, is_text, role_of, text_of, wording
from conversational.options import Placement
from conversational.recall import prompt
from conversational.records import Recall

RECALLED = "recalled-memory-"
_MAX_DEPTH = 8
# A node may have moved the block within the question, or changed its case and spacing, or cut off its end.
_OPENING = r"\s+".join(map(re.escape, [prompt.OPEN, *prompt.PREAMBLE.split()]))
_BLOCK = re.compile(rf"({_OPENING}.*?(?:{prompt.CLOSE}|\Z))(?:\n\n| )?", re.DOTALL | re.IGNORECASE)

# What goes at the start of a list of messages, and what goes just before the question.
_View = tuple[list[BaseMessage], list[BaseMessage]]


class Overlay:
    """`key` is the state key that receives the messages; `supplied` is what it holds at the start of the turn.

    Unless `anchored`, the question is kept elsewhere, and not among them.
    """

    def __init__(
        self, recall: Recall, placement: Placement, key: str, supplied: Keyed, *, anchored: bool = True
    ) -> None:
        self._key, self._supplied = key, supplied
        self._anchor = next(iter(latest_request(supplied).values()), None) if anchored else None
        spoken = [message for message in supplied.values() if not isinstance(message, SystemMessage)]
        user_first = not spoken or isinstance(spoken[0], HumanMessage)
        block = prompt.memory_block(recall)
        front = prompt.replayed(recall.history[: recall._older], user_first)
        late = prompt.replayed(recall.history[recall._older :])
        self._preface = block if placement == "user" and self._anchor else ""
        if placement == "none":
            front, late = [], []
        elif block and placement == "system":
            front = [SystemMessage(block), *front]
        elif block and not self._preface:
            front = [HumanMessage(block), *[AIMessage(prompt.ACKNOWLEDGEMENT)] * bool(front or user_first), *front]
        run = uuid4().hex[:8]
        for number, message in enumerate(front + late):
            message.id = f"{RECALLED}{run}-{number}"
        self._views: dict[str, _View] = {key: (front, late)}
        self._wordings = Counter(wording(message) for message in front + late)

    def __bool__(self) -> bool:
        return bool(self._wordings or self._preface)

    def show(self, state: Any, *, anywhere: bool = True, create: bool = False) -> Any:
        """Lay the messages over a state. Unless `anywhere`, only over lists that hold the question."""
        if isinstance(state, list):
            return self._shown(self._key, state, anywhere) if any(map(_peek, state)) else state
        fields, changes = fields_of(state), {}
        for key in list(self._views):
            items = fields.get(key)
            if items is None and create and key == self._key:
                items = []
            if isinstance(items, list):
                changes[key] = self._shown(key, items, anywhere)
        return with_fields(state, changes)

    def _shown(self, key: str, items: list[Any], anywhere: bool) -> list[Any]:
        front, late = self._views[key]
        start = next((n for n, item in enumerate(items) if not isinstance(_peek(item), SystemMessage)), len(items))
        anchor = self._find_anchor(items)
        if anchor is None:
            end = start if self._anchor else len(items)
            return [*items[:start], *front, *items[start:end], *late, *items[end:]] if anywhere else items
        asked, like = items[anchor], items[anchor]
        if self._preface and (message := _peek(asked)):
            asked = _with_content_of(asked, _prefaced(message, self._preface))
        front, late = _in_form_of(like, front), _in_form_of(like, late)
        return [*items[:start], *front, *items[start:anchor], *late, asked, *items[anchor + 1 :]]

    def _find_anchor(self, items: Sequence[Any]) -> int | None:
        if self._anchor is None:
            return None
        by_text = None
        for position in reversed(range(len(items))):
            if isinstance(message := _peek(items[position]), HumanMessage) and not self._is_recalled(message):
                if message.id and message.id == self._anchor.id:
                    return position
                if by_text is None and text_of(self._unprefaced(message)) == text_of(self._anchor):
                    by_text = position
        return by_text

    def _is_recalled(self, message: BaseMessage) -> bool:
        # Those that the caller supplied are an enclosing wrapper's, and its to lift.
        return bool(message.id and message.id.startswith(RECALLED)) and message.id not in self._supplied

    def _recalled_in(self, items: Sequence[Any]) -> dict[int, BaseMessage]:
        """By position. One rebuilt under a new id is known by its words, and by standing before the question."""
        found = {n: item for n, item in enumerate(items) if isinstance(item, BaseMessage) and self._is_recalled(item)}
        if not found:
            unmatched = self._wordings.copy()
            for position in range(self._find_anchor(items) or 0):
                message = _peek(items[position])
                if message and message.id not in self._supplied and unmatched[wording(message)] > 0:
                    unmatched[wording(message)] -= 1
                    found[position] = message
        return found

    def learn(self, update: Any, replacing: Collection[str]) -> None:
        """Apply what a node did to recalled messages (redacted, trimmed, summarised), so that later nodes see it."""
        if isinstance(update, list | tuple) and any(isinstance(item, Command) for item in update):
            for item in update:
                self.learn(item, replacing)
            return
        update = update.update if isinstance(update, Command) else update
        for key, value in ({self._key: update} if isinstance(update, list) else fields_of(update)).items():
            whole = key != self._key or key in replacing or isinstance(value, Overwrite)
            items = (
                value.value if isinstance(value, Overwrite) else [value] if isinstance(value, BaseMessage) else value
            )
            if isinstance(items, list):
                self._learn(
                    key, items, whole or any(getattr(item, "id", None) == REMOVE_ALL_MESSAGES for item in items)
                )

    def _learn(self, key: str, items: list[Any], whole: bool) -> None:
        written = list(self._recalled_in(items).values())
        front, late = self._views[self._key]
        if whole and (written or key in self._views):
            late_ids = {message.id for message in late}
            kept = [message for message in written if not isinstance(message, RemoveMessage)]
            self._views[key] = [m for m in kept if m.id not in late_ids], [m for m in kept if m.id in late_ids]
        elif written:
            edits = {message.id: message for message in written}
            front, late = (
                [edits.get(m.id, m) for m in part if not isinstance(edits.get(m.id), RemoveMessage)]
                for part in (front, late)
            )
            self._views[key] = front, late
        anchor = self._find_anchor(items) if self._preface else None
        if anchor is not None and (asked := _peek(items[anchor])) and (block := self._block_in(text_of(asked))):
            self._preface = block[1]
            self._views.setdefault(key, ([], []))

    def hide(self, value: Any, depth: int = 0) -> Any:
        """`value` without recalled messages; the same object if it had none."""
        if isinstance(value, str):
            return self._without_block(value)
        if isinstance(value, bytes | int | float | None) or depth > _MAX_DEPTH:
            return value
        if isinstance(value, BaseMessage):
            return self._unprefaced(value)
        if self._preface and (message := _peek(value)) and (own := self._unprefaced(message)) is not message:
            return _with_content_of(value, own)
        if type(value) in (list, tuple):
            recalled = self._recalled_in(value)
            kept = [self.hide(item, depth + 1) for position, item in enumerate(value) if position not in recalled]
            return (
                value
                if not recalled and all(new is old for new, old in zip(kept, value, strict=True))
                else type(value)(kept)
            )
        if isinstance(value, Send):
            sent = copy.copy(value)
            sent.arg = self.hide(value.arg, depth + 1)
            return sent
        changes = {}
        for key, old in fields_of(value).items():
            alone = key == self._key and isinstance(old, BaseMessage) and self._is_recalled(old)
            if (new := [] if alone else self.hide(old, depth + 1)) is not old:
                changes[key] = new
        return with_fields(value, changes)

    def _block_in(self, text: str) -> re.Match[str] | None:
        """One that the question came with is the user's own text, or an enclosing wrapper's to lift."""
        block = _BLOCK.search(text) if self._preface else None
        return block if block and self._anchor and block[1] not in text_of(self._anchor) else None

    def _without_block(self, text: str) -> str:
        return _cut(text) if self._block_in(text) else text

    def _unprefaced(self, message: BaseMessage) -> BaseMessage:
        return _cut_message(message) if self._preface and self._block_in(text_of(message)) else message


def without_preface(message: BaseMessage) -> BaseMessage:
    """For callers that never saw the question as asked: only a whole block at the start is taken for memory's."""
    text = text_of(message)
    is_prefaced = text.startswith(f"{prompt.OPEN}\n{prompt.PREAMBLE}") and prompt.CLOSE in text
    return _cut_message(message) if is_prefaced else message


def _cut_message(message: BaseMessage) -> BaseMessage:
    if not isinstance(message, HumanMessage):
        return message
    if isinstance(message.content, str):
        return message.model_copy(update={"content": _cut(message.content)})
    content = list(message.content)
    for position, part in enumerate(content):
        if is_text(part) and _BLOCK.search(text := part if isinstance(part, str) else part["text"]):
            content[position : position + 1] = [{"type": "text", "text": rest}] if (rest := _cut(text)) else []
            break
    return message.model_copy(update={"content": content})


def _cut(text: str) -> str:
    return _BLOCK.sub("", text, count=1)


def _with_content_of(item: Any, message: BaseMessage) -> Any:
    """A dict keeps its id and its other keys."""
    if isinstance(item, dict):
        return {**item, "content": message.content}
    return (item[0], message.content) if isinstance(item, tuple) else message


def _prefaced(message: BaseMessage, block: str) -> BaseMessage:
    if isinstance(message.content, str):
        return message.model_copy(update={"content": f"{block}\n\n{message.content}"})
    return message.model_copy(update={"content": [{"type": "text", "text": block}, *message.content]})


def _peek(item: Any) -> BaseMessage | None:
    """The item as a message, if it plainly is one."""
    if isinstance(item, BaseMessage):
        return item
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
    return as_message(item) if is_pair or (isinstance(item, dict) and "content" in item) else None


def _in_form_of(example: Any, messages: Sequence[BaseMessage]) -> list[Any]:
    """A graph that keeps its messages as dicts or pairs gets the recalled ones so too."""
    if isinstance(example, dict):
        return list(convert_to_openai_messages(list(messages)))
    if isinstance(example, tuple):
        plain = ("human", "system")
        return [
            (role_of(m), m.content) if m.type in plain or (m.type == "ai" and not getattr(m, "tool_calls", None)) else m
            for m in messages
        ]
    return list(messages)
