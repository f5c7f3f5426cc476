"""For graphs other than `create_agent`'s: lay the injection over each node's state, and lift it off what it writes."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, Overwrite, Send

from conversational.graph.injection import PREFACE, Injection, Shown, peek, with_content_of, without_block
from conversational.graph.state import fields_of, with_fields
from conversational.graph.wrap.langgraph_private import ROOT
from conversational.messages import text_of

_MAX_DEPTH = 8
# A container with this many more items than the node was shown messages is data, and is not looked into.
_UNRELATED_ITEMS = 200


class Overlay:
    """One call's injection in a graph's state. What a node returns is traced back to what it was shown.

    Messages go in the list under `key`. If the question is not among them, it is the text under `text_key`.
    """

    def __init__(
        self,
        injection: Injection,
        key: str,
        find_question: Callable[[Sequence[Any]], int | None],
        asked: str,
        text_key: str | None = None,
    ) -> None:
        self._key, self._find_question, self._asked, self._text_key = key, find_question, asked, text_key
        self._preface = injection.preface
        # A node may copy the view to another key, as a `pre_model_hook` does. Later nodes then find it there too.
        self._injections = {key: replace(injection, preface="") if text_key else injection}
        # Every item that any node has been shown, by the object's identity; and the latest view.
        self._shown: dict[int, Shown] = {}
        self._view: list[Shown] = []
        self._trimmed: list[Any] = []

    @property
    def injection(self) -> Injection:
        """As nodes have left it."""
        return self._injections[self._key]

    def show(self, state: Any, *, was_sent: bool, create: bool) -> Any:
        """The argument of a `Send` gets the memory only in lists that hold the question. `create` makes the list."""
        if isinstance(state, list):
            return self._shown_list(self._key, state, was_sent) if any(map(peek, state)) else state
        fields, changes = fields_of(state), {}
        for key in list(self._injections):
            items = [] if fields.get(key) is None and create and key == self._key else fields.get(key)
            if isinstance(items, list) and (items or self._text_key):
                changes[key] = self._shown_list(key, items, was_sent and not create)
        if self._preface and isinstance(text := fields.get(self._text_key), str):
            return with_fields(state, {**changes, self._text_key: f"{self._preface}\n\n{text}"})
        return with_fields(state, changes)

    def revise(self, state: Any) -> Any:
        """A state, or a list of messages, with the revisions alone."""
        if isinstance(state, list):
            return self.injection.revise(state)
        items = fields_of(state).get(self._key)
        return with_fields(state, {self._key: self.injection.revise(items)}) if isinstance(items, list) else state

    def _shown_list(self, key: str, items: list[Any], needs_question: bool) -> list[Any]:
        items = self._injections[key].revise(items)
        question = len(items) if self._text_key else self._find_question(items)
        if question is None and needs_question:
            return items
        view = self._injections[key].apply(items, question)
        self._shown.update((id(shown.item), shown) for shown in view)
        if key == self._key:
            kept = {id(shown.own) for shown in view}
            self._view, self._trimmed = view, [item for item in items if id(item) not in kept]
        return [shown.item for shown in view]

    def lift(self, update: Any, replacing: Collection[str]) -> Any:
        """A node's update without the memory. What it did to recalled messages is kept, for later nodes to see."""
        if isinstance(update, list | tuple) and any(isinstance(item, Command) for item in update):
            return type(update)(self.lift(item, replacing) for item in update)
        if isinstance(update, Command):
            return replace(update, update=self.lift(update.update, replacing), goto=self.hide(update.goto))
        if isinstance(update, list):
            return self._lifted(self._key, update, ROOT in replacing)
        if not fields_of(update) or isinstance(update, Send):
            return self.hide(update)
        changes = {}
        for key, value in fields_of(update).items():
            if (lifted := self._lifted(key, value, key in replacing)) is not value:
                changes[key] = lifted
        return with_fields(update, changes)

    def _lifted(self, key: str, value: Any, replaces: bool) -> Any:
        if isinstance(value, Overwrite):
            return Overwrite(self._lifted(key, value.value, replaces=True))
        if key == self._key and isinstance(value, BaseMessage):
            return next(iter(self._lifted(key, [value], replaces=False)), [])
        if not isinstance(value, list) or (key != self._key and self._is_data(value)):
            return self.hide(value)
        cleared = [n + 1 for n, item in enumerate(value) if getattr(item, "id", None) == REMOVE_ALL_MESSAGES]
        whole = replaces or bool(cleared)
        origins = self._trace(value, by_position=whole)
        self._learn(key, value, origins, whole=whole or key != self._key)
        own = self._own(value, origins, 0)
        first = next((shown for shown in self._view if shown.own and not _is_system(shown.own)), None)
        if whole and key == self._key and self._trimmed and any(origin is first for origin in origins):
            start = next(n for n, item in enumerate(own) if not _is_system(item) and n >= max(cleared, default=0))
            return [*own[:start], *self._trimmed, *own[start:]]
        return own

    def _learn(self, key: str, items: list[Any], origins: list[Shown | None], *, whole: bool) -> None:
        """Apply a node's redaction, trimming or removal of recalled messages."""
        edits: dict[str | None, BaseMessage] = {}
        preface = self._preface if key in self._injections else ""
        for item, origin in zip(items, origins, strict=True):
            if origin and origin.recalled and (message := peek(item)):
                edits[origin.recalled.id] = message.model_copy(update={"id": origin.recalled.id})
            elif origin and isinstance(message := peek(item), HumanMessage) and (found := self._find(text_of(message))):
                preface = self._preface = found[1]

        def edited(messages: list[BaseMessage]) -> list[BaseMessage]:
            kept = [edits.get(message.id, message) for message in messages if message.id in edits or not whole]
            return [message for message in kept if not isinstance(message, RemoveMessage)]

        if edits or preface or key in self._injections:
            was, preface = self.injection, "" if self._text_key else preface
            self._injections[key] = replace(was, front=edited(was.front), late=edited(was.late), preface=preface)

    def hide(self, value: Any, depth: int = 0) -> Any:
        """Any value without the memory; the same object if it had none."""
        if isinstance(value, str):
            return PREFACE.sub("", value, count=1) if self._find(value) else value
        if isinstance(value, bytes | int | float | None) or depth > _MAX_DEPTH or self._is_data(value):
            return value
        if isinstance(value, BaseMessage):
            return self._unprefaced(value)
        if type(value) in (list, tuple):
            own = self._own(value, self._trace(value, by_position=False), depth)
            return value if own is value else type(value)(own)
        if isinstance(value, Send):
            sent = copy.copy(value)
            sent.arg = self.hide(value.arg, depth + 1)
            return sent
        hidden = {key: self.hide(old, depth + 1) for key, old in fields_of(value).items()}
        return with_fields(value, {key: new for key, new in hidden.items() if new is not fields_of(value)[key]})

    def _is_data(self, value: Any) -> bool:
        return isinstance(value, list | tuple | dict) and len(value) > len(self._view) + _UNRELATED_ITEMS

    def _own(self, items: Any, origins: list[Shown | None], depth: int) -> Any:
        """Without recalled items, and with the agent's own in the place of the copies that it was shown."""
        own = []
        for item, origin in zip(items, origins, strict=True):
            if origin is None:
                own.append(self.hide(item, depth + 1))
            elif origin.own is origin.item:
                own.append(item)
            elif origin.own is not None and (message := peek(item)):
                own.append(origin.own if item == origin.item else with_content_of(item, self._unprefaced(message)))
        is_unchanged = len(own) == len(items) and all(new is old for new, old in zip(own, items, strict=True))
        return items if is_unchanged else own

    def _trace(self, items: Sequence[Any], *, by_position: bool) -> list[Shown | None]:
        """For each item, what it was in the view: the same object, a message of the same id, or a copy in its place."""
        origins: list[Shown | None] = [self._shown.get(id(item)) for item in items]
        if all(origins) or not (unknown := [n for n, item in enumerate(items) if not origins[n] and peek(item)]):
            return origins
        by_id = {_id_of(shown.item): shown for shown in self._view}
        by_id.pop(None, None)
        for position in unknown:
            origins[position] = by_id.get(_id_of(items[position]))
        unknown = [position for position in unknown if not origins[position]]
        found = set(map(id, origins))
        missing = [shown for shown in self._view if id(shown) not in found]
        for place, shown in _copies([items[position] for position in unknown], missing, by_position):
            origins[unknown[place]] = shown
        return origins

    def _find(self, text: str) -> re.Match[str] | None:
        """A block that the question came with is the user's own text, or an enclosing wrapper's to lift."""
        found = PREFACE.search(text) if self._preface else None
        return found if found and found[1] not in self._asked else None

    def _unprefaced(self, message: BaseMessage) -> BaseMessage:
        if not isinstance(message, HumanMessage) or not self._find(text_of(message)):
            return message
        return without_block(message, self.hide)


def _copies(items: Sequence[Any], view: Sequence[Shown], by_position: bool) -> list[tuple[int, Shown]]:
    """Pair messages that were built anew, with no trace of their ids, with the items of the view in their places.

    If a node gave back the whole list, the places are the same. Otherwise the two lists are lined up by their
    words. A run counts only with a user's message in it, since a new reply may well read like an old one.
    """
    if not items or not view:
        return []
    ours, theirs = [_outline(shown.item) for shown in view], [_outline(item) for item in items]
    pairs = {}
    for start, place, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        if any(role in ("human", "system") for role, _ in ours[start : start + size]):
            pairs.update({place + step: start + step for step in range(size)})
    shift = next((place - start for place, start in pairs.items()), 0)
    roles = [role for role, _ in theirs[shift : shift + len(ours)]]
    is_in_step = shift >= 0 and all(place - start == shift for place, start in pairs.items())
    if (by_position or pairs) and is_in_step and roles == [role for role, _ in ours]:
        pairs = {start + shift: start for start in range(len(ours))}
    return [(place, view[start]) for place, start in pairs.items()]


def _outline(item: Any) -> tuple[str, str]:
    message = peek(item)
    return (message.type, "".join(text_of(message).casefold().split())) if message else ("", "")


def _id_of(item: Any) -> str | None:
    found = item.get("id") if isinstance(item, dict) else getattr(item, "id", None)
    return found if isinstance(found, str) else None


def _is_system(item: Any) -> bool:
    return isinstance(peek(item), SystemMessage)
