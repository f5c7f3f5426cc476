"""Where each kind of agent keeps its question, its messages and its answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable
from langgraph.graph import END, START, StateGraph
from langgraph.pregel import Pregel

from conversational.errors import InvalidInputError
from conversational.graph import internals
from conversational.graph.callables import as_graph, as_text
from conversational.graph.exchange import require_messages
from conversational.graph.internals import PREVIOUS, ROOT, Graph
from conversational.graph.state import fields_of, with_fields
from conversational.inputs import suggestion
from conversational.messages import as_message, as_messages, listed
from conversational.options import Options


class Agent:
    """An agent with a list of messages: under `messages`, or as its whole state."""

    key = "messages"

    def __init__(self, graph: Graph, *, is_callable: bool) -> None:
        self.graph, self.is_callable = graph, is_callable
        self.is_entrypoint = internals.is_entrypoint(graph)
        self.merges = is_callable or internals.merges_by_id(graph.channels.get(self.key, graph.channels.get(ROOT)))
        self.replaces = self.is_entrypoint or not internals.replacing_keys(graph).isdisjoint((self.key, ROOT))
        self.channels = [name for name in (*self._keys(), ROOT, START, END, PREVIOUS) if name in graph.channels]

    def _keys(self) -> tuple[str, ...]:
        return (self.key,)

    def _state(self, channels: Mapping[str, Any]) -> Any:
        return channels.get(END) if self.is_entrypoint else channels.get(ROOT, channels)

    def messages_in(self, value: Any) -> list[Any]:
        found = value if isinstance(value, list | BaseMessage) else fields_of(value).get(self.key)
        return [] if found is None else listed(found)

    def asked(self, input: Any) -> list[Any]:
        """The messages of a call's input."""
        return self.messages_in(input)

    def held(self, channels: Mapping[str, Any]) -> list[Any]:
        """The messages that a thread already has."""
        return self.messages_in(channels.get(PREVIOUS) if self.is_entrypoint else self._state(channels))

    def pending(self, channels: Mapping[str, Any]) -> list[Any]:
        """The messages of a thread that is in the middle of a turn."""
        return self.held(channels) + self.asked(channels.get(START))

    def progress(self, channels: Mapping[str, Any], *, final: bool) -> list[Any] | None:
        """The messages so far, or None if there is nothing to see yet."""
        if self.is_entrypoint and not final:
            return None
        state = self._state(channels)
        messages = self.messages_in(state)
        if self.is_entrypoint and state is not None and not any(map(as_message, messages)):
            return [AIMessage(as_text(state))]
        return messages

    def prepared(self, input: Any, new_id: Callable[[int], str]) -> list[Any]:
        """The input's messages, with ids. LangGraph would write them on the caller's objects, which may be reused."""
        items = self.asked(input)
        require_messages(items)
        items = as_messages(items) if self.merges else items
        return [
            item.model_copy(update={"id": new_id(position)}) if isinstance(item, BaseMessage) and not item.id else item
            for position, item in enumerate(items)
        ]

    def with_messages(self, input: Any, items: list[Any]) -> Any:
        if isinstance(input, list | BaseMessage):
            return {self.key: items} if self.is_callable else items
        as_given = not self.merges and not isinstance(fields_of(input).get(self.key), list)
        return input if as_given else with_fields(input, {self.key: items})

    def without_ids(self, input: Any) -> Any:
        """A model, chain or function has no schema that would keep the ids out of its output."""
        if not self.is_callable or not isinstance(input, Mapping):
            return input
        return {key: value for key, value in input.items() if key not in ("session_id", "user_id")}


class KeyedAgent(Agent):
    """An agent with a question under one key and an answer under another."""

    def __init__(self, graph: Graph, options: Options, *, is_callable: bool) -> None:
        if not (options.input_key and options.output_key):
            raise InvalidInputError("input_key and output_key go together, and history_key needs both. Pass them.")
        self._input_key, self._output_key, self.key = options.input_key, options.output_key, options.history_key or ""
        super().__init__(graph, is_callable=is_callable)
        self.merges, self.replaces = False, True
        if not self.is_entrypoint and ROOT not in graph.channels:
            for option in ("input_key", "output_key", "history_key"):
                if (key := getattr(options, option)) and key not in graph.channels:
                    raise InvalidInputError(
                        f"{option}={key!r} is not in the agent's state. {suggestion(key, graph.stream_channels_list)}"
                    )

    def _keys(self) -> tuple[str, ...]:
        return self._input_key, self._output_key, self.key

    def asked(self, input: Any) -> list[Any]:
        question = fields_of(input).get(self._input_key)
        history = self.messages_in(fields_of(input)) if isinstance(fields_of(input).get(self.key), list) else []
        return [] if question in (None, "") else [*history, HumanMessage(as_text(question), id=None)]

    def held(self, channels: Mapping[str, Any]) -> list[Any]:
        history = fields_of(self._state(channels)).get(self.key)
        return history if isinstance(history, list) else []

    def pending(self, channels: Mapping[str, Any]) -> list[Any]:
        return self.asked(channels.get(START)) or self.asked(self._state(channels))

    def progress(self, channels: Mapping[str, Any], *, final: bool) -> list[Any] | None:
        answer = fields_of(self._state(channels)).get(self._output_key)
        return [AIMessage(as_text(answer))] if final and answer is not None else None

    def prepared(self, input: Any, new_id: Callable[[int], str]) -> list[Any]:
        if not (items := self.asked(input)):
            raise InvalidInputError(f"The input has no {self._input_key!r}. Pass the question under that key.")
        return items

    def with_messages(self, input: Any, items: list[Any]) -> Any:
        return input


def adapt(agent: Any, options: Options) -> Agent:
    if isinstance(agent, StateGraph):
        agent = agent.compile()
    is_callable = not isinstance(agent, Pregel)
    if is_callable and (isinstance(agent, type) or not (isinstance(agent, Runnable) or callable(agent))):
        raise InvalidInputError(
            f"A {type(agent).__name__} cannot be wrapped. Pass a LangGraph graph, a chat model, a chain or a function."
        )
    if is_callable and getattr(getattr(agent, "bound", getattr(agent, "runnable", None)), "checkpointer", None):
        raise InvalidInputError(
            "Retries or fallbacks around this graph would hide its checkpointer. Wrap the graph itself, "
            "then add them: with_memory(graph).with_retry()."
        )
    graph = as_graph(agent, options) if is_callable else agent
    if options.input_key or options.output_key or options.history_key:
        return KeyedAgent(graph, options, is_callable=is_callable)
    if options.enabled and {"messages", ROOT}.isdisjoint(keys := internals.input_keys(graph)):
        raise InvalidInputError(
            f"This graph takes no `messages`; its input keys are {', '.join(keys)}. Name the keys of its question, its "
            "answer and its history: "
            "with_memory(graph, input_key='question', output_key='answer', history_key='history')."
        )
    return Agent(graph, is_callable=is_callable)
