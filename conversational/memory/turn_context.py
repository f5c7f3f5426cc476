"""What a turn and its memory tell each other, besides the arguments of `recall` and `add`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from conversational.backends.base import Revision
from conversational.recall.branches import Branch

_active: ContextVar[TurnContext | None] = ContextVar("conversational_context", default=None)


class Moment(NamedTuple):
    """When a turn recalled. Its resume recalls as of then, so that the model's prompt goes on unchanged."""

    at: float
    last_seq: int
    # Digests of the keys of the pins that there were.
    pins: list[str]


class Seen(NamedTuple):
    """A session as a turn found it, and a hash of the text of each of its records that the model is shown."""

    messages: int
    last_seq: int
    edits: int
    texts: dict[int, int]


@dataclass
class TurnContext:
    """One turn's own facts. It is not an argument, because an overridden `recall` or `add` could not pass it on."""

    # Set by the turn.
    session_id: str
    branch: Branch | None = None
    metadata: Mapping[str, Any] | None = None
    turn_id: str = field(default_factory=lambda: uuid4().hex)
    # How many of the supplied messages, at their end, are the question.
    new_messages: int | None = None
    # Whether the caller sent work on the question along with it, such as the results of tools that it ran.
    continues: bool = False
    # Whether `trim_thread` has cut anything.
    has_trimmed: bool = False
    # The turn asked for something to be forgotten, which storing it would say again; or it began incognito.
    skip_store: bool = False
    has_finished: bool = False

    # Set by `recall`, unless the turn is resumed.
    moment: Moment | None = None
    # Set by `recall`. The ids of recalled messages that are older than those that the caller supplied.
    older: set[str | None] = field(default_factory=set)
    # The ids to store the question under, if not its own: an earlier attempt's, or fresh ones.
    question_ids: list[str] = field(default_factory=list)
    # What the model is shown, by session. None until `recall` has run.
    shown: dict[str, Seen] | None = None
    # The user's data when `recall` ran, and whether the session was in the log then.
    revision: Revision | None = None
    had_session: bool = False

    # Set by `add`: what it left out, and why.
    errors: list[str] = field(default_factory=list)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def context_of(session_id: str) -> TurnContext | None:
    """That of the turn which is calling, if it is this session's."""
    context = _active.get()
    return context if context and context.session_id == session_id else None


def active_metadata() -> Mapping[str, Any] | None:
    """That of the turn which is calling, even if an overridden `add` has changed its session's id."""
    context = _active.get()
    return context.metadata if context else None


# Hand-wired nodes share no state that they can count on. Turns that never reach the second are dropped in time.
_HANDED_OVER = 1024
_between_nodes: OrderedDict[tuple[str, str], tuple[TurnContext, list[str]]] = OrderedDict()
_between_nodes_lock = threading.Lock()


def hand_over(context: TurnContext, question: list[str]) -> None:
    """Keep a context, and the keys of its turn's question, for the node that stores that turn."""
    with _between_nodes_lock:
        _between_nodes[context.session_id, question[-1] if question else ""] = context, question
        if len(_between_nodes) > _HANDED_OVER:
            _between_nodes.popitem(last=False)


def take_over(session_id: str, keys: Collection[str]) -> tuple[TurnContext | None, list[str] | None]:
    """What was handed over for the latest of these messages that has anything."""
    with _between_nodes_lock:
        for key in [*reversed(list(keys)), ""]:
            if handed := _between_nodes.pop((session_id, key), None):
                return handed
    return None, None
