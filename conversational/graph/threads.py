"""A turn's place in a checkpointed thread, and what a new turn does about one that never finished."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from conversational.errors import StorageError
from conversational.graph.exchange import Keyed, earlier_than
from conversational.graph.turn import Ids
from conversational.messages import calls_of, results_after, wording
from conversational.recall.branches import Branch

_FORMAT = 1
_UNANSWERED = "This call did not complete."


@dataclass(frozen=True)
class Marker:
    """Kept with each checkpoint of a turn. It holds ids, and no text."""

    ids: Ids
    branch: Branch
    question: Sequence[str]

    def dumps(self) -> str:
        return json.dumps([_FORMAT, self.ids.session_id, self.ids.user_id, str(self.branch), list(self.question)])

    @classmethod
    def loads(cls, text: str) -> Marker:
        version, *rest = json.loads(text)
        if version > _FORMAT:
            raise StorageError("A newer release of conversational wrote this thread's checkpoint. Upgrade it.")
        session_id, user_id, branch, question = rest
        return cls(Ids(session_id, user_id), Branch.parse(branch), question)


def next_branch(previous: Marker | None, *, follows: bool) -> Branch:
    """A new turn follows a finished one. Any other run takes the place of the turn that it starts in."""
    key = uuid4().hex[:12]
    if previous is None:
        return Branch(uuid4().hex[:12], 1, key, "")
    root, depth, last, parent = previous.branch
    return Branch(root, depth + 1, key, last) if follows else Branch(root, depth, key, parent)


def failed_attempt(held: Keyed, marker: Marker, question: Keyed) -> list[str]:
    """The messages of an unfinished turn that is being asked again.

    If a tool has run they are left alone, because the agent must know what it has done.
    """
    asked = [held[key] for key in marker.question if key in held and key not in question]
    if not asked or list(map(wording, asked)) != list(map(wording, question.values())):
        return []
    leftovers = list(held)[len(earlier_than(marker.question, held)) :]
    return [] if any(isinstance(held[key], ToolMessage) for key in leftovers) else leftovers


def missing_results(messages: Sequence[BaseMessage], position: int) -> list[ToolMessage]:
    """Results for the calls at `position` that have none. Providers reject a transcript without them."""
    answered = results_after(messages, position)
    calls = [call for call in calls_of(messages[position]) if call not in answered]
    return [ToolMessage(_UNANSWERED, tool_call_id=call, status="error", id=str(uuid4())) for call in calls]


def closing_results(held: Sequence[BaseMessage], incoming: Iterable[BaseMessage]) -> list[ToolMessage]:
    """Those for the call that a cancelled run left at the end of its thread."""
    last = next((n for n in reversed(range(len(held))) if not isinstance(held[n], ToolMessage)), None)
    return [] if last is None else missing_results([*held, *incoming], last)


def mended(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    return [
        part for position, message in enumerate(messages) for part in (message, *missing_results(messages, position))
    ]


def resent(held: Keyed, incoming: Keyed, question: Keyed) -> list[str]:
    """The keys of a transcript's earlier part, if the client sent it again under new ids and the thread has it."""
    earlier = [key for key in earlier_than(question, incoming) if key not in held]
    if not any(isinstance(incoming[key], AIMessage) for key in earlier):
        return []
    remaining = map(wording, held.values())
    return earlier if all(wording(incoming[key]) in remaining for key in earlier) else []
