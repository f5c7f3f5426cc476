"""One running turn: whose it is, what it recalled, and how it is stored. Wrapper, nodes and middleware all use it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config

from conversational.backends import Backend, Location
from conversational.clock import Clock, as_zone
from conversational.errors import (
    EmbedderMismatchError,
    InvalidInputError,
    MemoryRecallError,
    MemoryStoreError,
    SessionIdRequiredError,
    SessionOwnerError,
    describe,
    failures,
)
from conversational.graph.exchange import Keyed, latest_request
from conversational.graph.internals import RUN_KEY
from conversational.graph.state import fields_of
from conversational.inputs import optional_id
from conversational.memory.memory import Memory, storing
from conversational.memory.vector_memory import VectorMemory
from conversational.messages import text_of
from conversational.options import Options
from conversational.recall.branches import Branch
from conversational.recall.prompt import dates_of
from conversational.records import Recall

logger = logging.getLogger("conversational")

_entered: ContextVar[ActiveTurn | None] = ContextVar("conversational_turn", default=None)
_order = itertools.count()


@dataclass(frozen=True)
class Ids:
    session_id: str
    user_id: str | None


def as_memory(memory: Memory | Location, options: Options) -> Memory:
    opened = memory if isinstance(memory, Memory) else VectorMemory(memory)
    if options.enabled:
        opened._retriever.check()
    return opened


def resolve_ids(
    state: Any,
    configurable: Mapping[str, Any],
    thread: Ids | None = None,
    *,
    resuming: bool = False,
    outer: ActiveTurn | None = None,
) -> Ids:
    """`thread` has the ids of the checkpointed thread's last turn, and `outer` is an enclosing wrapper's turn."""
    given = {}
    if configurable.get("user_id") == "":  # LangGraph's server sets this when nobody is signed in.
        configurable = {**configurable, "user_id": None}
    for name in ("session_id", "user_id"):
        in_state, in_config = (optional_id(source.get(name), name) for source in (fields_of(state), configurable))
        if in_state and in_config and in_state != in_config:
            raise InvalidInputError(f"The input and the config give different values of {name}. Pass it in one place.")
        given[name] = in_config or in_state
    session, user = given["session_id"], given["user_id"]
    if thread:
        if session not in (None, thread.session_id):
            raise InvalidInputError("This thread belongs to another session_id. Use a new thread_id for a new session.")
        user = user or (thread.user_id if resuming else None)
        Backend.check_owner(thread.user_id, user)
        return Ids(thread.session_id, user)
    if outer and session in (None, outer.ids.session_id):
        return Ids(outer.ids.session_id, user or outer.ids.user_id)
    if session := session or optional_id(configurable.get("thread_id"), "thread_id"):
        return Ids(session, user)
    raise SessionIdRequiredError(
        "This call has no session_id. Add 'session_id' to the input, next to the messages, "
        "or pass config={'configurable': {'session_id': ...}}."
    )


def blank_report() -> dict[str, Any]:
    return {"turn_id": None, "stored": False, "history": [], "relevant": [], "tokens": 0, "errors": []}


class ActiveTurn:
    def __init__(self, memory: Memory, options: Options, ids: Ids, branch: Branch | None = None) -> None:
        self.memory, self.options, self.ids, self.branch = memory, options, ids, branch
        self.recalled = Recall()
        self.report = blank_report()
        self.order = next(_order)

    def recall(self, supplied: Keyed, question: Keyed) -> Recall:
        query = "\n".join(map(text_of, (question or latest_request(supplied)).values()))
        arguments = {**self.options.for_recall(), "messages": list(supplied.values())}
        if self.branch:
            arguments["_branch"] = self.branch
        try:
            recalled = self.memory.recall(query, session_id=self.ids.session_id, user_id=self.ids.user_id, **arguments)
        except (SessionOwnerError, EmbedderMismatchError):
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if self.options.fail_on_recall_error:
                raise MemoryRecallError(f"Recall failed. {describe(error)}") from error
            logger.warning("Recall failed, so this turn runs without memory. %s", describe(error))
            recalled = Recall(errors=[describe(error)])
        if failures(recalled.errors) and self.options.fail_on_recall_error:
            raise MemoryRecallError(f"Recall was incomplete. {' '.join(recalled.errors)}")
        had = supplied.keys() - question.keys()  # An overridden `recall` may not heed `messages`.
        zone = as_zone(self.options.timezone) if self.options.timezone else None
        self.recalled = replace(
            recalled,
            history=[message for message in recalled.history if message.id not in had],
            _dates=recalled._dates or dates_of(Clock(zone).now()),
        )
        self.report |= {
            "history": [message.id for message in self.recalled.history],
            "relevant": [
                {"id": hit.message.id, "similarity": round(float(hit.similarity), 4)} for hit in recalled.relevant
            ],
            "tokens": recalled.tokens,
            "errors": list(recalled.errors),
        }
        if self.options.profile:
            self.report["profile"] = list(dict.fromkeys(hit.message.id for hit in recalled.profile))
        return self.recalled

    def store(self, question: Sequence[BaseMessage], reply: Sequence[BaseMessage]) -> None:
        ids = self.recalled._question_ids
        if len(ids) == len(question):
            question = [message.model_copy(update={"id": known}) for message, known in zip(question, ids, strict=True)]
        if not (messages := [*question, *reply]):
            return
        token = storing.set((self.ids.session_id, self.branch))
        try:
            turn = self.memory.add(messages, session_id=self.ids.session_id, user_id=self.ids.user_id)
        except SessionOwnerError:
            raise
        except Exception as error:  # Likewise.
            if self.options.fail_on_store_error:
                raise MemoryStoreError(f"The turn was not stored. {describe(error)}", messages) from error
            logger.warning("The turn was not stored. %s", describe(error))
            self.report["errors"] = [*self.report["errors"], describe(error)]
        else:
            turn_id = getattr(turn, "id", None)
            self.report |= {"stored": True, "turn_id": None if turn_id is None else str(turn_id)}
        finally:
            storing.reset(token)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the current turn where no wrapper's config carries it."""
        token = _entered.set(self)
        try:
            yield
        finally:
            _entered.reset(token)


def active_turn() -> ActiveTurn | None:
    """The innermost turn that the calling code runs in."""
    run = (var_child_runnable_config.get() or {}).get("configurable", {}).get(RUN_KEY)
    turns = [turn for turn in (run and run.turn, _entered.get()) if turn]
    return max(turns, key=lambda turn: turn.order, default=None)


def current_recall() -> Recall:
    """What memory gave the running turn, for any node, tool or prompt in it. Outside a turn it is empty."""
    turn = active_turn()
    return turn.recalled if turn else Recall()
