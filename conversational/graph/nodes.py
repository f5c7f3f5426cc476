"""The two nodes. In a graph that users wire themselves, they work on its `messages`."""

from __future__ import annotations

from typing import Any, Unpack

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.types import Overwrite

from conversational.backends import Location
from conversational.concurrency import in_thread
from conversational.errors import InvalidInputError
from conversational.graph.exchange import Exchange, earlier_than, keyed, latest_request, open_question, require_messages
from conversational.graph.overlay import RECALLED, Overlay, without_preface
from conversational.graph.state import fields_of
from conversational.graph.turn import ActiveTurn, as_memory, blank_report, resolve_ids
from conversational.memory.memory import Memory
from conversational.messages import as_messages
from conversational.options import OptionArgs, Options


class _Node(Runnable[Any, Any]):
    def __init__(self, memory: Memory | Location, **options: Unpack[OptionArgs]) -> None:
        self._options = Options.parse(options)
        if memory is None:
            raise InvalidInputError(
                "The two nodes must share a memory. Create one with VectorMemory(), and give it to both."
            )
        self.memory = as_memory(memory, self._options)

    def _turn(self, state: Any, config: RunnableConfig | None) -> ActiveTurn:
        return ActiveTurn(self.memory, self._options, resolve_ids(state, (config or {}).get("configurable", {})))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await in_thread(self.invoke, input, config)


def _own_messages(state: Any) -> list[Any]:
    messages = as_messages(fields_of(state).get("messages", []))
    return [without_preface(message) for message in messages if not (message.id or "").startswith(RECALLED)]


class MemoryRecall(_Node):
    """Puts recalled messages into the state's `messages`, which needs a reducer. `MemoryStore` takes them out again.

    It also writes `memory_report` and the `Recall` itself, as `memory_context`, if the state has those keys.
    """

    name = "memory_recall"

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if not self._options.enabled:
            return None
        turn, messages = self._turn(input, config), _own_messages(input)
        require_messages(messages)
        supplied = keyed(messages)
        recalled = turn.recall(supplied, open_question(supplied))
        shown = Overlay(recalled, self._options.placement, "messages", supplied).show(messages)
        # The store node takes `question` out again. Without it, a message that the agent adds could pass for it.
        report = {**turn.report, "question": list(open_question(supplied))}
        return {"messages": Overwrite(shown), "memory_report": report, "memory_context": recalled}


class MemoryStore(_Node):
    """Stores the user's latest messages and the answer to them."""

    name = "memory_store"

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if not self._options.enabled:
            return {"memory_report": blank_report()}
        turn, messages = self._turn(input, config), _own_messages(input)
        if (earlier := fields_of(input).get("memory_report")) and not earlier["stored"]:
            turn.report |= earlier
        turn.recalled = fields_of(input).get("memory_context") or turn.recalled
        supplied = keyed(messages)
        asked = turn.report.pop("question", ())
        question = {key: supplied[key] for key in asked if key in supplied} or latest_request(supplied)
        exchange = Exchange(question, earlier_than(question, supplied))
        exchange.observe(messages)
        turn.store(list(question.values()), exchange.reply(self._options.store_tool_messages))
        return {"messages": Overwrite(messages), "memory_report": turn.report}
