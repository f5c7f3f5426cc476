"""The two nodes, for a graph that users wire themselves. They work on its `messages`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Unpack
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.runtime import get_runtime
from langgraph.types import Overwrite

from conversational.backends import Location
from conversational.concurrency import in_thread
from conversational.errors import ConversationalError, InvalidInputError, SessionOwnerError
from conversational.graph.actions import Keeper
from conversational.graph.admission import Admission, admit
from conversational.graph.guard import ThreadGuard
from conversational.graph.ids import Ids
from conversational.graph.injection import RECALLED, without_preface
from conversational.graph.start import Marker, Start, Thread, next_branch, start_turn, thread_id_of
from conversational.graph.state import fields_of
from conversational.graph.turn import RunningTurn, as_memory
from conversational.graph.turn_messages import Keyed, as_asked, earlier_than, keyed, latest_request, open_question
from conversational.graph.turn_state import Opening, blank_report
from conversational.graph.watching import run_tree
from conversational.memory.ledger import digest
from conversational.memory.memory import Memory
from conversational.messages import as_messages, wording
from conversational.options import OptionArgs, Options


class _Node(Runnable[Any, Any]):
    def __init__(self, memory: Memory | Location, **options: Unpack[OptionArgs]) -> None:
        self._options = Options.parse(options)
        if memory is None:
            raise InvalidInputError(
                "The two nodes must share a memory. Create one with VectorMemory(), and give it to both."
            )
        if self._options.trim_thread:
            raise InvalidInputError(
                "These nodes write to the state, so trim_thread would cut the checkpoint too. "
                "Use with_memory or MemoryMiddleware for it."
            )
        self.memory = as_memory(memory, self._options)
        if self._options.remember_tools:
            run_tree()

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        configurable = (config or {}).get("configurable", {})
        if not self._options.enabled and not thread_id_of(configurable):
            return {"memory_report": blank_report()}
        messages = as_messages(fields_of(input).get("messages", []))
        own = [without_preface(message) for message in messages if not (message.id or "").startswith(RECALLED)]
        report = fields_of(input).get("memory_report") or {}
        # The store node takes `options` out of the report, so they are there only while a turn is unfinished.
        thread = Thread(
            keyed(own), finished="options" not in report, options=report.get("options"),
            id=thread_id_of(configurable), keeps_marker=False,
        )  # fmt: skip
        return self._run(input, configurable, thread, getattr((config or {}).get("callbacks"), "parent_run_id", None))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await in_thread(self.invoke, input, config)

    def _run(self, state: Any, configurable: Mapping[str, Any], thread: Thread, run: UUID | None) -> dict[str, Any]:
        """`thread` has the state's own messages, with the call's input merged in. `run` is this node's."""
        raise NotImplementedError


class MemoryRecall(_Node):
    """Puts recalled messages into the state's `messages`, which needs a reducer. `MemoryStore` takes them out again.

    It also writes `memory_report` and the `Recall` itself, as `memory_context`, if the state has those keys.
    """

    name = "memory_recall"

    def _run(self, state: Any, configurable: Mapping[str, Any], thread: Thread, run: UUID | None) -> dict[str, Any]:
        context, messages = None, thread.messages
        with suppress(RuntimeError, LookupError, AttributeError):  # It may be called outside a graph.
            context = get_runtime().context
        last = dict(list(messages.items())[-1:])
        ledger = self.memory._ledger if thread.id else None
        try:
            admission = admit(self.memory, self._options, thread, state, configurable, incoming=last, context=context)
        except SessionOwnerError:
            if ledger:  # The input is in the thread by now, and a node that raises cannot take it out.
                ledger.refuse(thread.id or "", open_question(messages))
            raise
        if ledger and len(open_question(messages)) > 1:
            refused = ledger.refused(thread.id or "")
            thread.messages = messages = {key: item for key, item in messages.items() if digest(key) not in refused}
        ids, options = admission
        if thread.id and options.enabled:
            before, incoming = self._thread_and_input(messages, ids)
        else:
            before, incoming = Thread(), list(messages.values())
        start = start_turn(before, incoming)
        turn = RunningTurn(self.memory, admission, start, replace(thread, finished=before.finished))
        turn.check_thread()
        turn.recall()
        if options.store_unfinished:  # No node is called when a stream is closed, so this cannot wait.
            turn.storer.store(finished=False)
        if turn.keeps_actions:
            run_tree().watch_graph_of(run, turn.storer.keep)
        changes = options.changes_from(self._options)
        _hand_over(turn, changes)
        # For the store node, which may run in a later call, and takes both out again. Without `question`, a message
        # that the agent adds could pass for it.
        report = {**turn.report, "question": list(start.question)} | ({"options": changes} if changes else {})
        if not options.enabled and not turn.injection.revisions:
            return {"memory_report": report}
        own = list(start.messages.values())
        shown = Overwrite(turn.prompt(own) if own else [])
        return {"messages": shown, "memory_report": report, "memory_context": turn.recalled}

    def _thread_and_input(self, messages: Keyed, ids: Ids) -> tuple[Thread, list[BaseMessage]]:
        """The input is already merged into the thread, whose finished part ends with the last stored message."""
        keys, finished = list(messages), 0
        with suppress(ConversationalError):  # Recall will report it. A hosted memory has no history.
            for last in self.memory.history(ids.session_id, limit=1):
                finished = keys.index(last.id) + 1 if last.id in messages and last.type != "human" else 0
        question = list(open_question(messages))
        if question and messages[keys[-1]].type == "human":
            # If what follows that part opens with the words that it ends with, it is a failed attempt and its retry.
            first, last_key = keys[min(finished, len(keys) - 1)], keys[-1]
            answers = [key for key in keys[finished:] if messages[key].type == "ai"]
            if first != last_key and wording(messages[first]) == wording(messages[last_key]) and len(answers) < 2:
                held = {key: messages[key] for key in keys[:-1]}
                marker = Marker(ids, next_branch(None, follows=True), [first])
                return Thread(held, marker, finished=False), [messages[last_key]]
        return Thread({key: messages[key] for key in keys[:finished]}), [messages[key] for key in keys[finished:]]


class MemoryStore(_Node):
    """Stores the user's latest messages and the answer to them."""

    name = "memory_store"

    def _run(self, state: Any, configurable: Mapping[str, Any], thread: Thread, run: UUID | None) -> dict[str, Any]:
        messages, report = thread.messages, fields_of(state).get("memory_report")
        report = dict(report) if report and "question" in report else {}
        report.pop("options", None)
        # The recall node has checked the thread's owner, unless this call is a resume, which need not name a user.
        names_user = fields_of(state).get("user_id") or configurable.get("user_id")
        checked = thread if names_user else replace(thread, messages={})
        ids, options = admit(self.memory, self._options, checked, state, configurable, incoming=None)
        handed = _take_over(ids.session_id, messages)
        asked = report.pop("question", handed.question if handed else None)
        if asked is None or (asked and messages.keys().isdisjoint(asked)):
            asked = list(latest_request(messages))
        question = as_asked(asked, handed.wordings if handed and handed.question == asked else (), messages)
        earlier = earlier_than(question or latest_request(messages), messages)
        if handed:
            options = replace(options.narrowed(handed.switches), metadata=options.metadata or handed.metadata)
        turn = RunningTurn(self.memory, Admission(ids, options), Start(messages, question, earlier), thread)
        if handed:
            turn.opening, turn.guard = handed.opening, handed.guard
            turn.storer.keeper = handed.keeper or turn.storer.keeper
        turn.report |= report
        turn.messages.observe(messages.values())
        turn.storer.store()
        if not options.enabled:
            return {"memory_report": turn.report}
        return {"messages": Overwrite(list(messages.values())), "memory_report": turn.report}


class _Handed(NamedTuple):
    """What the first node leaves for the second, since the two share no state that they can count on."""

    opening: Opening
    guard: ThreadGuard
    keeper: Keeper | None
    # The keys of the question's messages, and the digests of their words.
    question: list[str]
    wordings: list[str]
    # What the call switched off, and the turn's metadata.
    switches: dict[str, bool]
    metadata: Mapping[str, Any] | None


# Turns that never reach the second node are dropped in time.
_HANDED_OVER = 1024
_between_nodes: OrderedDict[tuple[str, str], _Handed] = OrderedDict()
_between_nodes_lock = threading.Lock()


def _hand_over(turn: RunningTurn, changes: Mapping[str, Any]) -> None:
    question = list(turn.messages.question)
    switches = {name: changes[name] for name in ("enabled", "store") if name in changes}
    handed = _Handed(
        turn.opening,
        turn.guard,
        turn.storer.keeper if turn.keeps_actions else None,
        question,
        turn.start.wordings,
        switches,
        turn.options.metadata,
    )
    with _between_nodes_lock:
        _between_nodes[turn.ids.session_id, question[-1] if question else ""] = handed
        if len(_between_nodes) > _HANDED_OVER:
            _between_nodes.popitem(last=False)


def _take_over(session_id: str, messages: Keyed) -> _Handed | None:
    """What was handed over for the latest of these messages that has anything."""
    with _between_nodes_lock:
        for key in [*reversed(messages), ""]:
            if handed := _between_nodes.pop((session_id, key), None):
                return handed
    return None
