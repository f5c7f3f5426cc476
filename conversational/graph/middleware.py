"""The same memory as middleware for `create_agent`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, NotRequired, Unpack
from uuid import uuid4

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest
from langchain.agents.middleware.types import ExtendedModelResponse, OmitFromInput, OmitFromOutput, PrivateStateAttr
from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.types import Command

from conversational.backends import Location
from conversational.concurrency import in_thread
from conversational.errors import ConversationalError, InvalidInputError
from conversational.graph.admission import admit
from conversational.graph.inner_threads import InnerThreads, depth_of
from conversational.graph.lent_checkpointer import lent
from conversational.graph.start import Marker, Thread, mended, next_branch, resume_turn, start_turn, thread_id_of
from conversational.graph.turn import RunningTurn, as_memory, outer_ids
from conversational.graph.turn_messages import Keyed, keyed, latest_request, open_question
from conversational.graph.turn_state import blank_report
from conversational.memory.memory import Memory
from conversational.options import OptionArgs, Options

# Turns that fail or are interrupted never report back, so only so many are kept. One that is dropped recalls again.
_RUNNING_TURNS = 1024


class MemoryState(AgentState[Any]):
    # Untracked, or a call that left its user_id out would inherit the last one.
    session_id: NotRequired[Annotated[str, UntrackedValue, OmitFromOutput]]
    user_id: NotRequired[Annotated[str, UntrackedValue, OmitFromOutput]]
    memory_report: NotRequired[Annotated[dict[str, Any], OmitFromInput]]
    # The turn's `marker`, its call's `options`, and whether it has `finished`. While it runs, also its `question` as
    # the model first saw it; afterwards, the key of the thread's `last` message.
    memory_turn: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]
    # Names this call's entry among the running turns. A resumed call starts without one.
    memory_run: NotRequired[Annotated[str, UntrackedValue, PrivateStateAttr]]


class MemoryMiddleware(AgentMiddleware[MemoryState, Any, Any]):
    """Takes `with_memory`'s memory and options. List it first, so that it stores what other middleware has finished."""

    state_schema = MemoryState

    def __init__(self, memory: Memory | Location = None, **options: Unpack[OptionArgs]) -> None:
        super().__init__()
        self._options = Options.parse(options)
        if self._options.input_key or self._options.output_key or self._options.history_key:
            raise InvalidInputError("create_agent always has `messages`. Remove input_key, output_key and history_key.")
        self.memory = as_memory(memory, self._options)
        self._lock = threading.RLock()
        self._running: OrderedDict[str, _Entry] = OrderedDict()

    def before_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        configurable, run = get_config()["configurable"], uuid4().hex
        thread, incoming = _thread_and_input(keyed(state["messages"]), state.get("memory_turn"), configurable)
        if not self._options.enabled and not thread.id:
            return None
        try:
            admission = admit(
                self.memory, self._options, thread, state, configurable,
                incoming=incoming, outer=outer_ids(), context=runtime.context,
            )  # fmt: skip
        except ConversationalError as error:
            # The input may be in a checkpoint by now. It is taken out first, and the next hook raises.
            self._entry(run).error = error
            # On a thread that the bare agent began, its history cannot be told from the input.
            refused = incoming if thread.messages else open_question(incoming)
            return {"messages": [RemoveMessage(key) for key in refused], "memory_run": run}
        start = start_turn(thread, list(incoming.values()), can_mend=admission.options.enabled)
        turn = RunningTurn(self.memory, admission, start, thread)
        turn.check_thread()
        # With no thread, the marker only takes the ids and the question to the next hook.
        marker = turn.marker() or Marker(
            turn.ids, next_branch(None, follows=True), list(start.question), wordings=turn.start.wordings
        )
        record = {"marker": marker.dumps(), "finished": False, "options": turn.options.changes_from(self._options)}
        update: dict[str, Any] = {"memory_turn": record, "memory_run": run, "memory_report": blank_report()}
        # In the state itself, so that a summariser does not read what has been erased either.
        changes = turn.take_revisions() | dict.fromkeys(start.removed)
        for result in start.added:  # These are only ever in the model's view.
            changes.pop(result.id or "", None)
        if changes:
            update["messages"] = [message or RemoveMessage(key) for key, message in changes.items()]
        return update

    async def abefore_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        return await in_thread(self.before_agent, state, runtime)

    def _entry(self, name: str) -> _Entry:
        with self._lock:
            if name not in self._running and len(self._running) >= _RUNNING_TURNS:
                self._running.popitem(last=False)
            return self._running.setdefault(name, _Entry())

    def _recall_or_observe(self, state: Any) -> RunningTurn | None:
        """The running turn. It recalls on first use, so that the query has been through any redaction."""
        record, configurable = state.get("memory_turn"), get_config()["configurable"]
        if (refused := self._running.get(state.get("memory_run"))) and refused.error:
            raise refused.error
        if not record or record["finished"] or not record["marker"]:
            return None
        # `before_agent` has saved the marker, so even a new turn is picked up as a paused one would be.
        marker, entry = Marker.loads(record["marker"]), self._entry(_name_of_run(state))
        thread = Thread({}, marker, finished=False, options=record.get("options"), id=thread_id_of(configurable))
        admission = admit(self.memory, self._options, thread, state, configurable, incoming=None)
        with entry.lock:  # Parallel tools ask at once.
            if entry.turn is None or entry.turn.options != admission.options:
                thread.messages = keyed(state["messages"])
                if not admission.options.enabled:
                    thread.marker = replace(marker, question=list(latest_request(thread.messages)), wordings=())
                start = resume_turn(thread, [keyed(record.get("question", []))])
                start.resumes = marker.moment is not None
                turn = RunningTurn(self.memory, admission, start, replace(thread, marker=marker))
                turn.messages.observe(state["messages"])
                turn.check_thread(began_earlier=True)
                turn.recall()
                if turn.options.store_unfinished:  # No hook is called when a stream is closed, so this cannot wait.
                    turn.storer.store(finished=False)
                entry.turn = turn
        entry.turn.messages.observe(state["messages"])
        return entry.turn

    def _before_model(self, state: Any) -> RunningTurn | None:
        if turn := self._recall_or_observe(state):
            turn.check_late_results(keyed(state["messages"]))
        return turn

    def _request(self, request: ModelRequest[Any], turn: RunningTurn | None) -> ModelRequest[Any]:
        if turn is None or not (self._options.enabled or turn.injection.revisions):
            return request
        # With memory off for this call alone, earlier turns' thinking was still signed with it on.
        return request.override(
            messages=turn.prompt(mended(request.messages) if turn.options.enabled else request.messages)
        )

    def _response(self, response: Any, state: Any, turn: RunningTurn | None) -> Any:
        """Checkpoint what a resume needs. A summary may remove the question, and leave no other copy."""
        if turn is None or not turn.options.enabled or not (marker := turn.marker()):
            return response
        record = {**state["memory_turn"], "marker": marker.dumps()}
        record.setdefault("question", list(turn.messages.question.values()))
        update = {} if record == state["memory_turn"] else {"memory_turn": record}
        if not state.get("memory_run"):
            update["memory_run"] = run = uuid4().hex  # type: ignore[assignment]
            with self._lock:
                self._running[run] = self._running.pop(_name_of_run(state), _Entry())
        return ExtendedModelResponse(response, Command(update=update)) if update else response

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        with _entered(turn := self._before_model(request.state)):
            return self._response(handler(self._request(request, turn)), request.state, turn)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        with _entered(turn := await in_thread(self._before_model, request.state)):
            return self._response(await handler(self._request(request, turn)), request.state, turn)

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        with _entered(turn := self._recall_or_observe(request.state)):
            _lend_checkpointer(request.runtime.config, turn)
            return handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with _entered(turn := await in_thread(self._recall_or_observe, request.state)):
            _lend_checkpointer(request.runtime.config, turn)
            return await handler(request)

    def after_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        turn, record = self._recall_or_observe(state), state.get("memory_turn")
        if not record:
            return {"memory_report": blank_report()}
        with self._lock:
            self._running.pop(_name_of_run(state), None)
        if turn:
            turn.storer.store()
        marker = latest.dumps() if turn and (latest := turn.marker()) else record["marker"]
        last = next(reversed(keyed(state["messages"][-1:])), None)
        report = turn.report if turn else blank_report()
        return {"memory_report": report, "memory_turn": {"marker": marker, "finished": True, "last": last}}

    async def aafter_agent(self, state: MemoryState, runtime: Any) -> dict[str, Any] | None:
        return await in_thread(self.after_agent, state, runtime)


class _Entry:
    """One call's turn, once it has recalled; or the refusal that its next hook is to raise."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.turn: RunningTurn | None = None
        self.error: ConversationalError | None = None


def _lend_checkpointer(config: RunnableConfig, turn: RunningTurn | None) -> None:
    """To any graph that a tool calls. Each call has a config of its own, which is one node deeper than the agent."""
    if turn:
        configurable = config["configurable"]
        threads = InnerThreads(turn, thread_id_of(configurable), depth_of(configurable) - 1)
        config["configurable"] = configurable | lent(configurable, threads)


def _name_of_run(state: Any) -> str:
    return str(state.get("memory_run") or state["memory_turn"]["marker"])


@contextmanager
def _entered(turn: RunningTurn | None) -> Iterator[None]:
    if turn is None:
        yield
    else:
        with turn.entered():
            yield


def _thread_and_input(
    messages: Keyed, record: dict[str, Any] | None, configurable: Mapping[str, Any]
) -> tuple[Thread, Keyed]:
    """Middleware sees the thread with the input already merged in. This tells them apart again."""
    if not record:
        return Thread(id=thread_id_of(configurable)), messages
    marker, keys = Marker.loads(record["marker"]) if record["marker"] else None, list(messages)
    if record.get("last") in messages and keys[-1] != record["last"]:
        new = keys[keys.index(record["last"]) + 1 :]
    else:
        new = list(open_question(messages)) if keys and messages[keys[-1]].type == "human" else []
        if marker and not record["finished"]:
            new = [key for key in new if key not in marker.question]
    held = {key: message for key, message in messages.items() if key not in set(new)}
    thread = Thread(held, marker, record["finished"], record.get("options"), thread_id_of(configurable))
    return thread, {key: messages[key] for key in new}
