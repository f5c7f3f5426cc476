"""The same memory as middleware for `create_agent`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, NotRequired, Unpack
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest
from langchain.agents.middleware.types import ExtendedModelResponse, OmitFromInput, OmitFromOutput, PrivateStateAttr
from langchain_core.messages import RemoveMessage
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.types import Command

from conversational.backends import Location
from conversational.concurrency import in_thread
from conversational.errors import ConversationalError, InvalidInputError
from conversational.graph import internals, threads
from conversational.graph.exchange import Exchange, Keyed, earlier_than, keyed, open_question, require_messages
from conversational.graph.overlay import Overlay
from conversational.graph.threads import Marker
from conversational.graph.turn import ActiveTurn, active_turn, as_memory, blank_report, resolve_ids
from conversational.memory.memory import Memory
from conversational.options import OptionArgs, Options

# Turns that fail or are interrupted never report back, so only so many are kept. One that is dropped recalls again.
_RUNNING_TURNS = 1024


class MemoryState(AgentState[Any]):
    # Untracked, or a call that left its user_id out would inherit the last one.
    session_id: NotRequired[Annotated[str, UntrackedValue, OmitFromOutput]]
    user_id: NotRequired[Annotated[str, UntrackedValue, OmitFromOutput]]
    memory_report: NotRequired[Annotated[dict[str, Any], OmitFromInput]]
    # The turn's marker, whether it has finished, and its question as the model first saw it.
    memory_turn: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    memory_run: NotRequired[Annotated[str, UntrackedValue, PrivateStateAttr]]


@dataclass
class _Running:
    turn: ActiveTurn
    exchange: Exchange
    recalled: bool = False


class MemoryMiddleware(AgentMiddleware[MemoryState, Any, Any]):
    """Takes `with_memory`'s memory and options. List it first, so that it stores what other middleware has finished."""

    state_schema = MemoryState

    def __init__(self, memory: Memory | Location = None, **options: Unpack[OptionArgs]) -> None:
        super().__init__()
        self._options = Options.parse(options)
        if self._options.input_key or self._options.output_key or self._options.history_key:
            raise InvalidInputError("create_agent always has `messages`. Remove input_key, output_key and history_key.")
        self.memory = as_memory(memory, self._options)
        self._lock = threading.Lock()
        self._running: OrderedDict[str, _Running | ConversationalError] = OrderedDict()

    def before_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        if not self._options.enabled:
            return None
        config, last, run = get_config(), state.get("memory_turn"), uuid4().hex
        previous = Marker.loads(last["marker"]) if last else None
        finished = not last or last["finished"]
        messages = keyed(state["messages"])
        question = open_question(messages)
        if previous and not finished:
            question = {key: message for key, message in question.items() if key not in previous.question} or question
        try:
            ids = resolve_ids(state, config["configurable"], previous.ids if previous else None, outer=active_turn())
            require_messages(messages)
        except ConversationalError as error:
            if not internals.is_checkpointed(config):
                raise
            # The input is in the thread by now. It is taken out first, and the next hook raises.
            self._keep(run, error)
            return {"messages": [RemoveMessage(key) for key in question], "memory_run": run}
        held = {key: message for key, message in messages.items() if key not in question}
        failed = threads.failed_attempt(held, previous, question) if previous and not finished else []
        follows = finished and not (previous and question.keys() & set(previous.question))
        marker = Marker(ids, threads.next_branch(previous, follows=follows), list(question))
        update = {
            "memory_turn": {"marker": marker.dumps(), "finished": False},
            "memory_run": run,
            "memory_report": blank_report(),
        }
        return {**update, "messages": [RemoveMessage(key) for key in failed]} if failed else update

    async def abefore_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        return self.before_agent(state, runtime)

    def _keep(self, run: str, value: _Running | ConversationalError) -> None:
        with self._lock:
            self._running[run] = value
            if len(self._running) > _RUNNING_TURNS:
                self._running.popitem(last=False)

    def _resume(self, state: Any) -> _Running | None:
        """The running turn. Recall waits until now, so that the query has been through any redaction."""
        run, record = state.get("memory_run"), state.get("memory_turn")
        running = self._running.get(run)
        if isinstance(running, ConversationalError):
            raise running
        if not self._options.enabled or not record or record["finished"]:
            return None
        messages = keyed(state["messages"])
        if running is None:
            config, marker = get_config(), Marker.loads(record["marker"])
            ids = resolve_ids(state, config["configurable"], marker.ids, resuming=True)
            branch = threads.next_branch(marker, follows=False) if internals.is_checkpointed(config) else None
            known: Keyed = keyed(record.get("question", [])) | messages
            question = {key: known[key] for key in marker.question if key in known}
            exchange = Exchange(question, earlier_than(question, messages), resumed=True)
            running = _Running(ActiveTurn(self.memory, self._options, ids, branch), exchange)
            if run:
                self._keep(run, running)
        running.exchange.observe(state["messages"])
        if not running.recalled:
            running.turn.recall(messages, running.exchange.question)
            running.recalled = True
        return running

    def _with_memories(self, request: ModelRequest[Any], running: _Running) -> ModelRequest[Any]:
        messages = threads.mended(request.messages)
        overlay = Overlay(running.turn.recalled, self._options.placement, "messages", keyed(messages))
        return request.override(messages=overlay.show(messages))

    @staticmethod
    def _noting_question(response: Any, state: Any, running: _Running) -> Any:
        """A summary may remove the question, and an interrupt would then leave no other copy."""
        if "question" in state["memory_turn"] or not running.turn.branch:
            return response
        record = {**state["memory_turn"], "question": list(running.exchange.question.values())}
        return ExtendedModelResponse(response, Command(update={"memory_turn": record}))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        if not (running := self._resume(request.state)):
            return handler(request)
        with running.turn.entered():
            return self._noting_question(handler(self._with_memories(request, running)), request.state, running)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        if not (running := await in_thread(self._resume, request.state)):
            return await handler(request)
        with running.turn.entered():
            return self._noting_question(await handler(self._with_memories(request, running)), request.state, running)

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        if not (running := self._resume(request.state)):
            return handler(request)
        with running.turn.entered():
            return handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if not (running := await in_thread(self._resume, request.state)):
            return await handler(request)
        with running.turn.entered():
            return await handler(request)

    def after_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        if not (running := self._resume(state)):
            return {"memory_report": blank_report()}
        with self._lock:
            self._running.pop(state.get("memory_run", ""), None)
        turn, exchange = running.turn, running.exchange
        turn.store(list(exchange.question.values()), exchange.reply(self._options.store_tool_messages))
        marker = Marker.loads(state["memory_turn"]["marker"])
        marker = replace(marker, branch=turn.branch or marker.branch)
        return {"memory_report": turn.report, "memory_turn": {"marker": marker.dumps(), "finished": True}}

    async def aafter_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        return await in_thread(self.after_agent, state, runtime)
