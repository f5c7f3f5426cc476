"""How a turn starts: what its thread holds, which messages are its question, and what an unfinished turn left."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from conversational.errors import StorageError
from conversational.graph.ids import Ids
from conversational.graph.turn_messages import (
    Keyed,
    already_said,
    as_asked,
    digest_of_words,
    earlier_than,
    keyed,
    latest_request,
    open_question,
)
from conversational.memory.receipts import Moment
from conversational.messages import calls_of, results_after, wording
from conversational.recall.branches import Branch

_FORMAT = 3
_UNANSWERED = "This call did not complete."


def dump_fields(fields: Iterable[Any]) -> str:
    """For a checkpoint's metadata, with the format's version."""
    return json.dumps([_FORMAT, *fields])


def load_fields(text: str) -> list[Any]:
    version, *fields = json.loads(text)
    if version > _FORMAT:
        raise StorageError("A newer release of conversational wrote this thread's checkpoint. Upgrade it.")
    return list(fields)


@dataclass(frozen=True)
class Marker:
    """Kept with each checkpoint of a turn, so that the turn can be resumed. It holds no text."""

    ids: Ids
    # Its depth is 0 while the thread has run only with memory off.
    branch: Branch
    # The keys of the question's messages.
    question: Sequence[str]
    # When the turn recalled, and a digest of what the model was shown.
    moment: Moment | None = None
    digest: str = ""
    # Messages of this turn whose signed thinking no longer matches what precedes it.
    unsigned: Sequence[str] = ()
    # How many of its session's erasures the thread had followed when the turn began.
    seen: int = 0
    # A digest of the words of each of the question's messages, as they were asked.
    wordings: Sequence[str] = ()

    @property
    def owner(self) -> Ids:
        """The ids that the thread is bound to. A turn with memory off binds no session."""
        return self.ids if self.branch.depth else Ids("", self.ids.user_id)

    def dumps(self) -> str:
        ids, recall = [self.ids.session_id, self.ids.user_id], [self.moment, self.digest, list(self.unsigned)]
        return dump_fields([*ids, str(self.branch), list(self.question), *recall, self.seen, self.wordings])

    @classmethod
    def loads(cls, text: str) -> Marker:
        """Each format has added fields at the end."""
        session_id, user_id, branch, question, *later = load_fields(text)
        moment = Moment(*later[0]) if later and later[0] else None
        return cls(Ids(session_id, user_id), Branch.parse(branch), question, moment, *later[1:])


@dataclass
class Thread:
    """What a checkpointer holds before a call. With none, it is empty."""

    messages: Keyed = field(default_factory=dict)
    # Of its last turn: the marker, whether it finished, and its call's `memory_options`.
    marker: Marker | None = None
    finished: bool = True
    options: Any = None
    # None if the agent has no thread of its own. Its input may then be an enclosing graph's, which `is_inherited`.
    id: str | None = None
    is_inherited: bool = False
    # Only the wrapper can tell whether there is a checkpointer, and the nodes have nowhere to keep a marker.
    is_surely_saved: bool = False
    keeps_marker: bool = True
    # False if the agent writes its own history, under other ids than the memory's.
    has_stored_ids: bool = True


@dataclass
class Start:
    """How one turn begins. Each front end makes `removed` and `added` true in its own way."""

    # All that the agent will have without memory, and the part of it that is this turn's question.
    messages: Keyed
    question: Keyed
    # The keys of messages that are not this turn's.
    earlier: list[str]
    # Whether this turn comes after the thread's last one, rather than in its place.
    follows: bool = True
    # Whether it goes on with the thread's last question, rather than asking a new one.
    resumes: bool = False
    # A failed attempt at the same question, and the old part of a transcript that was sent again.
    removed: list[str] = field(default_factory=list)
    # Results for a tool call that a cancelled run left open.
    added: list[ToolMessage] = field(default_factory=list)

    @property
    def wordings(self) -> list[str]:
        return [digest_of_words(message) for message in self.question.values()]


def thread_id_of(configurable: Mapping[str, Any]) -> str | None:
    return None if configurable.get("thread_id") is None else str(configurable["thread_id"])


def start_turn(thread: Thread, incoming: Sequence[object], *, can_mend: bool = True) -> Start:
    """A call that brings messages. `can_mend` says that the thread's reducer replaces and removes messages by id."""
    held, new = thread.messages, keyed(incoming)
    question, asked_before = open_question(new), thread.marker.question if thread.marker else []
    removed: list[str] = []
    added: list[ToolMessage] = []
    if can_mend and held:
        removed = _resent(held, new, question)
        if not thread.finished:
            removed += _failed_attempt(held, asked_before, question)
        held = {key: message for key, message in held.items() if key not in removed}
        incoming = [message for key, message in new.items() if key not in removed]
        if held.keys().isdisjoint(question):
            added = _closing_results(list(held.values()), new.values())
    messages = keyed([*held.values(), *added, *incoming])
    if not question and held:
        # A tool's result, or no message at all. If the last turn is unfinished, its question is still to be stored.
        if not thread.finished:
            question = {key: messages[key] for key in asked_before if key in messages} or open_question(messages)
        earlier = earlier_than(question, messages) if question else already_said(messages)
        return Start(messages, question, earlier, follows=thread.finished, resumes=True, removed=removed, added=added)
    if any(key != message.id for key, message in question.items()):
        # A message with no id is known by how many like it come before, which the thread may add to.
        question = dict(list(open_question(messages).items())[-len(question) :])
    is_redone = can_mend and not question.keys().isdisjoint(asked_before)
    follows = thread.finished and not is_redone
    return Start(messages, question, already_said(messages), follows=follows, removed=removed, added=added)


def resume_turn(thread: Thread, question_from: Iterable[Keyed] = (), *, edited: bool = False) -> Start:
    """A call that goes on from a checkpoint. `edited` says that the caller has changed its messages.

    If the question has been summarised away, it is looked for in `question_from`, such as earlier checkpoints.
    """
    messages, asked = thread.messages, thread.marker.question if thread.marker else []
    if thread.finished:
        question = open_question(messages) if edited else {}
        follows = question.keys().isdisjoint(asked)
        return Start(messages, question, already_said(messages), follows=follows, resumes=not question)
    question = as_asked(asked, thread.marker.wordings if thread.marker and not edited else (), messages)
    if edited or not thread.marker:
        latest = latest_request(messages)
        if not question or latest.keys() >= question.keys():
            question = latest
    for then in question_from if asked and not question else ():
        if question := {key: then[key] for key in asked if key in then}:
            break
    return Start(messages, question, earlier_than(question, messages), follows=False, resumes=True)


def next_branch(previous: Marker | None, *, follows: bool) -> Branch:
    """A new turn follows a finished one. Any other run takes the place of the turn that it starts in."""
    key = uuid4().hex[:12]
    if previous is None:
        return Branch(uuid4().hex[:12], 1, key, "")
    last = previous.branch
    if follows or not last.depth:
        return Branch(last.root, last.depth + 1, key, last.key)
    return Branch(last.root, last.depth, key, last.parent)


def unbound_marker(ids: Ids) -> Marker:
    """For a thread whose first turn has memory off."""
    return Marker(ids, next_branch(None, follows=True)._replace(depth=0), [])


def mended(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """With a result for every tool call. Providers reject a transcript without them."""
    whole: list[BaseMessage] = []
    for position, message in enumerate(messages):
        whole += [message, *_missing_results(messages, position)]
    return whole


def _failed_attempt(held: Keyed, asked_before: Sequence[str], question: Keyed) -> list[str]:
    """The messages of an unfinished turn that is being asked again.

    If a tool has run they are left alone, because the agent must know what it has done.
    """
    asked = [held[key] for key in asked_before if key in held and key not in question]
    if not asked or list(map(wording, asked)) != list(map(wording, question.values())):
        return []
    leftovers = list(held)[len(earlier_than(asked_before, held)) :]
    return [] if any(isinstance(held[key], ToolMessage) for key in leftovers) else leftovers


def _missing_results(messages: Sequence[BaseMessage], position: int) -> list[ToolMessage]:
    answered = results_after(messages, position)
    calls = [call for call in calls_of(messages[position]) if call not in answered]
    return [ToolMessage(_UNANSWERED, tool_call_id=call, status="error", id=str(uuid4())) for call in calls]


def _closing_results(held: Sequence[BaseMessage], incoming: Iterable[BaseMessage]) -> list[ToolMessage]:
    last = next((n for n in reversed(range(len(held))) if not isinstance(held[n], ToolMessage)), None)
    return [] if last is None else _missing_results([*held, *incoming], last)


def _resent(held: Keyed, incoming: Keyed, question: Keyed) -> list[str]:
    """The keys of a transcript's earlier part, if the client sent it again under new ids and the thread has it."""
    earlier = [key for key in earlier_than(question, incoming) if key not in held]
    if not any(isinstance(incoming[key], AIMessage) for key in earlier):
        return []
    remaining = map(wording, held.values())
    if all(wording(incoming[key]) in remaining for key in earlier):
        return earlier
    # The thread may have lost some to an erasure. It then still ends with the transcript's last exchange.
    ending = [
        wording(message) for message in held.values() if message.type in ("human", "ai") and not calls_of(message)
    ]
    return earlier if len(earlier) > 1 and [wording(incoming[key]) for key in earlier[-2:]] == ending[-2:] else []
