"""One turn, for every front end: recall, what the model is shown, and store. docs/architecture.md follows it."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage

from conversational.backends import Location
from conversational.clock import Clock
from conversational.concurrency import off_loop
from conversational.errors import (
    EmbedderMismatchError,
    MemoryRecallError,
    MemoryStoreError,
    SessionOwnerError,
    describe,
    failures,
    with_frames,
)
from conversational.graph.ids import Ids
from conversational.graph.injection import Injection, position_of, without_preface
from conversational.graph.start import Marker, Start, Thread, next_branch
from conversational.graph.turn_messages import Keyed, TurnMessages, latest_request
from conversational.memory.memory import Memory
from conversational.memory.turn_context import TurnContext
from conversational.memory.vector_memory import VectorMemory
from conversational.messages import text_of
from conversational.options import Options, Placement
from conversational.recall.prompt import dates_of
from conversational.recall.trimming import trim
from conversational.records import Recall

logger = logging.getLogger("conversational")

FORGET_TOOL = "forget_memory"

_running: ContextVar[RunningTurn | None] = ContextVar("conversational_turn", default=None)


def as_memory(memory: Memory | Location, options: Options) -> Memory:
    opened = memory if isinstance(memory, Memory) else VectorMemory(memory)
    if options.enabled:
        off_loop(opened._retriever.check)
    return opened


def blank_report() -> dict[str, Any]:
    return {"turn_id": None, "stored": False, "history": [], "relevant": [], "tokens": 0, "errors": []}


class RunningTurn:
    """A turn between its start and its end. A front end makes one, and then calls, in this order:

    1. `recall`, once.
    2. `prompt` for each model call, or else it lays `injection` over the state itself.
    3. `messages.observe`, whenever the agent's messages may have changed.
    4. `store`, if the agent finishes.

    `thread` is None without a checkpointer. `replaces` says that a node's write replaces the agent's whole list.
    """

    def __init__(
        self, memory: Memory, options: Options, ids: Ids, start: Start, thread: Thread | None, *, replaces: bool = False
    ) -> None:
        self.memory, self.options, self.ids, self._start = memory, options, ids, start
        self.messages = TurnMessages(start.question, start.earlier, replaces=replaces, resumed=start.resumes)
        self._paused = thread.marker if thread and start.resumes else None
        self.context = TurnContext(
            ids.session_id,
            branch=next_branch(thread.marker, follows=start.follows) if thread else None,
            moment=self._paused.moment if self._paused else None,
            metadata=options.metadata,
        )
        self._is_inside_another = running_turn() is not None
        self.recalled = Recall()
        self.injection = Injection()
        self.report = blank_report()

    def recall(self, placement: Placement | None = None) -> None:
        """Ask the memory, and plan the injection. `placement` replaces the option, for an agent that needs another."""
        placement = placement or self.options.placement
        earlier, asked = self._split()
        self._asked = list(asked.values())[:1]
        question = [self._own_words(message) for message in asked.values()]
        has_work_on_question = len(earlier) + len(question) < len(self._start.messages)
        self.context.continues = has_work_on_question and not self._start.resumes
        trimmed: list[BaseMessage] = []
        arguments = self.options.for_recall()
        if self.options.trim_thread:
            earlier, trimmed, arguments["max_context_tokens"] = trim(earlier, self.options)
        if not question and not earlier and placement != "none":
            placement = "inline"  # With no message of the user's, a replayed window would end on the model's own turn.
        if placement == "inline":
            arguments["placement"] = placement
        self.context.new_messages, self.context.has_trimmed = len(question), bool(trimmed)
        recalled = self._ask("\n".join(map(text_of, question)), messages=[*earlier.values(), *question], **arguments)

        # An overridden `recall` may not heed `messages`, and knows nothing of dates.
        history = [message for message in recalled.history if message.id not in earlier]
        dates = recalled._dates or dates_of(Clock(self.options.zone).now())
        self.recalled = replace(recalled, history=history, _dates=dates)
        self.injection = replace(Injection.plan(self.recalled, placement, earlier, self.context.older), trimmed=trimmed)
        if self._paused:
            has_changed = self._paused.digest != self.injection.digest
            unsigned = self._start.messages.keys() - self._start.earlier if has_changed else self._paused.unsigned
            self.injection = replace(self.injection, unsigned=sorted(unsigned))
        self._fill_report(counts_tokens=placement != "none" or self.options.placement == "none")

    def _split(self) -> tuple[Keyed, Keyed]:
        """The messages before the question, and the question. What follows it is the turn's own work."""
        messages = self._start.messages
        question = self.messages.question or latest_request(messages)
        earlier: Keyed = {}
        for key, message in messages.items():
            if key in question or (question and self._start.resumes and key not in self._start.earlier):
                break
            earlier[key] = message
        return earlier, question

    def _ask(self, query: str, **arguments: Any) -> Recall:
        """Call the memory's `recall`, which also fills in its part of `self.context`."""
        try:
            with self.context.active():
                recalled = self.memory.recall(
                    query, session_id=self.ids.session_id, user_id=self.ids.user_id, **arguments
                )
        except (SessionOwnerError, EmbedderMismatchError):
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if self.options.fail_on_recall_error:
                raise MemoryRecallError(f"Recall failed. {describe(error)}") from error
            logger.warning("Recall failed, so this turn runs without memory. %s", with_frames(error))
            return Recall(errors=[describe(error)])
        if failures(recalled.errors) and self.options.fail_on_recall_error:
            raise MemoryRecallError(f"Recall was incomplete. {' '.join(recalled.errors)}")
        return recalled

    def _fill_report(self, *, counts_tokens: bool) -> None:
        recalled = self.recalled
        self.report["history"] = [message.id for message in recalled.history]
        self.report["relevant"] = [
            {"id": hit.message.id, "similarity": round(float(hit.similarity), 4)} for hit in recalled.relevant
        ]
        if self.options.profile:
            self.report["profile"] = list(dict.fromkeys(hit.message.id for hit in recalled.profile))
        self.report["tokens"] = recalled.tokens if counts_tokens else 0
        self.report["errors"] = list(recalled.errors)

    def marker(self) -> Marker:
        """What a checkpoint must keep for this turn to be resumed, or followed."""
        assert self.context.branch is not None
        question, unsigned = list(self._start.question), list(self.injection.unsigned)
        return Marker(self.ids, self.context.branch, question, self.context.moment, self.injection.digest, unsigned)

    def find_question(self, items: Sequence[Any]) -> int | None:
        return position_of([*list(self.messages.question.values())[:1], *self._asked], items)

    def prompt(self, messages: Sequence[BaseMessage], injection: Injection | None = None) -> list[Any]:
        """The agent's messages as the model is to get them."""
        return [shown.item for shown in (injection or self.injection).apply(messages, self.find_question(messages))]

    def store(self, *, finished: bool = True) -> None:
        """Commit the question, and the reply if the turn has `finished`."""
        messages = [self._own_words(message) for message in self.messages.question.values()]
        if len(self.context.question_ids) == len(messages):
            known = zip(messages, self.context.question_ids, strict=True)
            messages = [message.model_copy(update={"id": stored_id}) for message, stored_id in known]
        if finished:
            self.context.has_finished = True
            messages += self.messages.reply(self.options.store_tool_messages)
        # The context does not outlast an interrupt, but the tool's result does.
        is_secret = self.context.skip_store or self.messages.has_result_of(FORGET_TOOL)
        if not messages or not self.options.store or is_secret:
            return
        arguments: dict[str, Any] = {"session_id": self.ids.session_id, "user_id": self.ids.user_id}
        if self.options.metadata and "metadata" in inspect.signature(self.memory.add).parameters:
            arguments["metadata"] = self.options.metadata
        try:
            with self.context.active():
                stored = self.memory.add(messages, **arguments)
        except SessionOwnerError:
            raise
        except Exception as error:  # A user's backend or service can raise anything.
            if self.options.fail_on_store_error:
                raise MemoryStoreError(f"The turn was not stored. {describe(error)}", messages) from error
            logger.warning("The turn was not stored. %s", with_frames(error))
            self.report["errors"] = [*self.report["errors"], describe(error)]
            return
        turn_id = getattr(stored, "id", None)
        self.report |= {"stored": True, "turn_id": None if turn_id is None else str(turn_id)}
        self.report["errors"] = [*self.report["errors"], *self.context.errors]

    def _own_words(self, message: BaseMessage) -> BaseMessage:
        """An enclosing wrapper may have put its memories in front of the question."""
        return without_preface(message) if self._is_inside_another else message

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the turn that `current_recall` and the memory tools see."""
        token = _running.set(self)
        try:
            yield
        finally:
            with suppress(ValueError):  # An abandoned async generator is closed in another context.
                _running.reset(token)


def running_turn() -> RunningTurn | None:
    """The innermost turn that the calling code runs in."""
    return _running.get()


def outer_ids() -> Ids | None:
    turn = running_turn()
    return turn.ids if turn else None


def current_recall() -> Recall:
    """What memory gave the running turn, for any node, tool or prompt in it. Outside a turn it is empty."""
    turn = running_turn()
    return turn.recalled if turn else Recall()
