"""`remember_tools`: turn each tool call that ran into an action, and store it at once."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from conversational.calls import OWN_TOOLS, action_text, at_most, call_text, result_digest
from conversational.errors import with_frames
from conversational.graph.turn_messages import is_answering_tool, is_handoff
from conversational.memory.ledger import digest
from conversational.messages import Action, text_of, whole_pairs
from conversational.options import Formatter

logger = logging.getLogger("conversational")

_FAILED = "-failed"


class Outcome(NamedTuple):
    """A tool call that has ended. If it has failed, its result is the error."""

    tool: str
    arguments: dict[str, Any]
    call_id: str | None
    result: str
    has_failed: bool = False


class Keeper:
    """One turn's actions. An action's id follows from its call, so a retry or a resume stores it once.

    `formatter_of` is False for a tool that is not kept. `store` gets actions, and the ids of those that they
    supersede. It returns the turn's id, or None if it failed.
    """

    def __init__(
        self,
        formatter_of: Callable[[str], bool | Formatter],
        store: Callable[[list[Action], Collection[str]], str | None],
    ) -> None:
        self._formatter_of, self._store = formatter_of, store
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._seen: set[tuple[str | None, str]] = set()
        # The calls that a node of the user's has made without their ids, each with an id of ours.
        self._unnamed: list[Outcome] = []
        self._failed: set[str] = set()
        self._unstored: list[Action] = []
        # The id that they are stored under, once one is.
        self.turn_id: str | None = None

    def keep(self, outcome: Outcome, turn_id: str) -> None:
        with self._lock:
            if outcome.call_id is None:
                same = [old for old in self._unnamed if old[:2] == outcome[:2] and not old.has_failed]
                self._unnamed.append(outcome := outcome._replace(call_id=f"#{len(same)}"))
            self._seen.add((outcome.call_id, outcome.tool))
            action = self._action(outcome, turn_id)
            if not action or action.id in self._failed:
                return
            self._failed.update([action.id or ""] * outcome.has_failed)
            self._unstored.append(action)
        # Calls that end while another is being stored wait for that, and then share one transaction.
        with self._storing:
            batch = list(self._unstored)
            if action in batch and not self._try_to_store(batch) and len(batch) > 1:
                self._try_to_store([action])  # Another of them may be at fault.

    def _try_to_store(self, actions: list[Action]) -> bool:
        if stored_as := self._store(actions, self._failures_mended_by(actions)):
            with self._lock:
                self._unstored, self.turn_id = [each for each in self._unstored if each not in actions], stored_as
        return bool(stored_as)

    def remaining(self, replies: Sequence[BaseMessage], turn_id: str) -> list[Action]:
        """Those that could not be stored yet, and those that only the agent's messages show, as a client's calls."""
        outcomes = outcomes_in(replies)
        if outcomes and isinstance(replies[-1], ToolMessage) and is_answering_tool(outcomes[-1].tool):
            outcomes.pop()  # It is the agent's structured answer.
        with self._storing, self._lock:
            unseen = [
                each for each in outcomes if not self._as_kept(each) and (each.call_id, each.tool) not in self._seen
            ]
            # An error that no tool raised is of a call that did not run: it was rejected, or there is no such tool.
            ran = [each for each in unseen if not each.has_failed]
            return [*self._unstored, *filter(None, (self._action(outcome, turn_id) for outcome in ran))]

    def ids_of(self, messages: Sequence[BaseMessage], turn_id: str) -> list[str]:
        """Those of the actions that are, or would be, kept of these messages' calls."""
        with self._lock:
            return [action_id(kept, turn_id) for each in outcomes_in(messages) for kept in (each, *self._as_kept(each))]

    def _as_kept(self, outcome: Outcome) -> list[Outcome]:
        """The calls without an id that a message's call may be."""
        return (
            []
            if (outcome.call_id, outcome.tool) in self._seen
            else [each for each in self._unnamed if each.tool == outcome.tool]
        )

    def _failures_mended_by(self, actions: Iterable[Action]) -> list[str]:
        return [f"{action.id}{_FAILED}" for action in actions if f"{action.id}{_FAILED}" in self._failed]

    def _action(self, outcome: Outcome, turn_id: str) -> Action | None:
        formatter = outcome.tool not in OWN_TOOLS and self._formatter_of(outcome.tool)
        if not formatter or (text := _text_of(outcome, formatter)) is None:
            return None
        return Action(
            content=text,
            id=action_id(outcome, turn_id),
            name=outcome.tool,
            status="error" if outcome.has_failed else None,
            digest=result_digest(outcome.call_id, outcome.result),
        )


def action_id(outcome: Outcome, turn_id: str) -> str:
    """Some servers give every call the same id, so the arguments count too."""
    call = call_text(outcome.tool, dict(sorted(outcome.arguments.items(), key=lambda pair: str(pair[0]))))
    return f"action-{digest(turn_id, outcome.call_id, call)}{_FAILED * outcome.has_failed}"


def outcomes_in(messages: Sequence[BaseMessage]) -> list[Outcome]:
    outcomes, calls = [], []
    for message in whole_pairs(messages):
        if isinstance(message, AIMessage):
            calls = list(message.tool_calls)
        elif isinstance(message, ToolMessage):
            call = calls.pop(0)
            if not is_handoff(message):
                outcomes.append(
                    Outcome(call["name"], call["args"], call["id"], text_of(message), message.status == "error")
                )
    return outcomes


def _text_of(outcome: Outcome, formatter: Any) -> str | None:
    if formatter is True:
        return action_text(outcome.tool, outcome.arguments, outcome.result)
    try:
        text = formatter(outcome.arguments, outcome.result)
        if not isinstance(text, str | None):
            raise TypeError
    except Exception as error:  # It may be there to keep data out, so none is kept in its place.
        if not outcome.has_failed:
            logger.warning(
                "A formatter of remember_tools failed, so only its tool's name is kept. %s", with_frames(error)
            )
        return "(no details were kept)"
    return at_most(text) if text and text.strip() else None
