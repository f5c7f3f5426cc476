"""The two nodes, for a graph that users wire themselves. They work on its `messages`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Unpack

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.runtime import get_runtime
from langgraph.types import Overwrite

from conversational.backends import Location
from conversational.concurrency import in_thread
from conversational.errors import ConversationalError, InvalidInputError
from conversational.graph.ids import Ids, resolve_ids
from conversational.graph.injection import RECALLED, without_preface
from conversational.graph.start import Marker, Start, Thread, next_branch, start_turn
from conversational.graph.state import fields_of
from conversational.graph.turn import RunningTurn, as_memory, blank_report
from conversational.graph.turn_messages import Keyed, earlier_than, keyed, latest_request, open_question
from conversational.memory.memory import Memory
from conversational.memory.turn_context import hand_over, take_over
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

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        configurable = (config or {}).get("configurable", {})
        options = self._options.narrowed(self._earlier_options(input)).narrowed(configurable.get("memory_options"))
        update: dict[str, Any] = {"memory_report": blank_report()}
        if options.enabled:
            context = None
            with suppress(RuntimeError, LookupError, AttributeError):  # It may be called outside a graph.
                context = get_runtime().context
            ids = resolve_ids(input, configurable, options.trusted_callers, context=context)
            messages = as_messages(fields_of(input).get("messages", []))
            own = [without_preface(message) for message in messages if not (message.id or "").startswith(RECALLED)]
            update = self._run(input, keyed(own), ids, options, has_thread="thread_id" in configurable)
        if isinstance(self, MemoryRecall) and (changes := options.changes_from(self._options)):
            update["memory_report"]["options"] = changes  # For the store node, which may run in a later call.
        return update

    def _earlier_options(self, state: Any) -> Any:
        """The `memory_options` of the call that began the turn, if this node goes on with it."""
        return (fields_of(state).get("memory_report") or {}).get("options")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await in_thread(self.invoke, input, config)

    def _run(self, state: Any, messages: Keyed, ids: Ids, options: Options, *, has_thread: bool) -> dict[str, Any]:
        raise NotImplementedError


class MemoryRecall(_Node):
    """Puts recalled messages into the state's `messages`, which needs a reducer. `MemoryStore` takes them out again.

    It also writes `memory_report` and the `Recall` itself, as `memory_context`, if the state has those keys.
    """

    name = "memory_recall"

    def _earlier_options(self, state: Any) -> Any:
        last = as_messages(fields_of(state).get("messages", []))[-1:]
        return super()._earlier_options(state) if last and last[0].type == "tool" else None

    def _run(self, state: Any, messages: Keyed, ids: Ids, options: Options, *, has_thread: bool) -> dict[str, Any]:
        thread, incoming = self._thread_and_input(messages, ids) if has_thread else (Thread(), list(messages.values()))
        start = start_turn(thread, incoming)
        turn = RunningTurn(self.memory, options, ids, start, None)
        turn.recall()
        if options.store_unfinished:  # No node is called when a stream is closed, so this cannot wait.
            turn.store(finished=False)
        turn.context.skip_store = self._options.store and not options.store
        hand_over(turn.context, list(start.question))
        own = list(start.messages.values())
        return {
            "messages": Overwrite(turn.prompt(own) if own else []),
            # The store node takes `question` out again. Without it, a message that the agent adds could pass for it.
            "memory_report": {**turn.report, "question": list(start.question)},
            "memory_context": turn.recalled,
        }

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

    def _run(self, state: Any, messages: Keyed, ids: Ids, options: Options, *, has_thread: bool) -> dict[str, Any]:
        report = fields_of(state).get("memory_report")
        report = dict(report) if report and "question" in report else {}
        report.pop("options", None)
        context, asked = take_over(ids.session_id, messages)
        asked = report.pop("question", asked)
        if asked is None or (asked and messages.keys().isdisjoint(asked)):
            asked = list(latest_request(messages))
        question = {key: messages[key] for key in asked if key in messages}
        earlier = earlier_than(question or latest_request(messages), messages)
        turn = RunningTurn(self.memory, options, ids, Start(messages, question, earlier), None)
        if context:
            context.metadata, turn.context = options.metadata or context.metadata, context
        turn.report |= report
        turn.messages.observe(messages.values())
        turn.store()
        return {"messages": Overwrite(list(messages.values())), "memory_report": turn.report}
