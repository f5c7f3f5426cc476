"""Where each kind of agent keeps its question, its messages and its answer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, RemoveMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol

from conversational.errors import InvalidInputError
from conversational.graph.state import fields_of, with_fields
from conversational.graph.wrap import langgraph_private as private
from conversational.graph.wrap.callables import as_graph, as_text
from conversational.graph.wrap.langgraph_private import PREVIOUS, ROOT, Graph
from conversational.inputs import suggestion
from conversational.messages import as_message, as_messages, listed
from conversational.options import Options, Placement

logger = logging.getLogger("conversational")

_MERGING = [("1", "a"), ("2", "b"), ("1", "c"), ("2", None)]
_CLEARING = [("1", "a"), (REMOVE_ALL_MESSAGES, None), ("2", "b")]


class Adapter:
    """Reads and writes an agent's list of messages: under `messages`, or as its whole state."""

    key = "messages"
    # Where the question is, if it is not in that list.
    text_key: str | None = None

    def __init__(self, graph: Graph, source: Any) -> None:
        self.graph, self.source, self.is_callable = graph, source, graph is not source
        self.is_entrypoint = private.is_entrypoint(graph)
        # Whether a write to the list replaces and removes messages by their ids, and whether it replaces them all.
        channel = graph.channels.get(self.key, graph.channels.get(ROOT))
        self.merges = self.is_callable or _ends_with(channel, _MERGING, [("1", "c")])
        self.replaces = self.is_entrypoint or not private.replacing_keys(graph).isdisjoint((self.key, ROOT))
        # Whether a write under `key` can start the list afresh.
        self.clears = self.is_callable or (self.key in graph.channels and _ends_with(channel, _CLEARING, [("2", "b")]))
        self.channels = [name for name in (*self._keys(), ROOT, START, END, PREVIOUS) if name in graph.channels]

    @property
    def keeps_messages(self) -> bool:
        """Whether a thread's messages are still there once a new input has come."""
        return self.is_entrypoint or not self.replaces or self.text_key is not None

    def placement(self, wanted: Placement) -> Placement:
        """The nearest that this agent allows."""
        return wanted

    def check_call(self, config: RunnableConfig) -> None:
        remote = getattr(self.source, "bound", self.source)
        if isinstance(remote, PregelProtocol) and not isinstance(remote, Pregel):
            configs: list[Any] = [config, getattr(self.source, "config", None), getattr(remote, "config", None)]
            if any((given or {}).get("configurable", {}).get("thread_id") for given in configs):
                raise InvalidInputError(
                    "A RemoteGraph with a thread_id would keep the recalled text in the server's thread, and could "
                    "not resume. Wrap the graph on the server instead, or call it with a session_id and no thread_id."
                )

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

    def prepared(self, input: Any, new_id: Callable[[int], str], *, has_thread: bool) -> list[Any]:
        """The input's messages, with ids. LangGraph would write them on the caller's objects, which may be reused."""
        items = self.asked(input)
        if not items and not has_thread and fields_of(input).keys() <= {"session_id", "user_id"} and input != []:
            raise InvalidInputError(
                "The input has no messages. Pass {'messages': [('user', '...')], 'session_id': ...}."
            )
        items = as_messages(items) if self.merges else items
        return [
            item.model_copy(update={"id": new_id(position)}) if isinstance(item, BaseMessage) and not item.id else item
            for position, item in enumerate(items)
        ]

    def with_messages(self, input: Any, items: list[Any]) -> Any:
        if isinstance(input, list | BaseMessage):
            return {self.key: items} if self.is_callable else items
        as_given = (not self.merges or not items) and not isinstance(fields_of(input).get(self.key), list)
        return input if as_given else with_fields(input, {self.key: items})

    def without_ids(self, input: Any) -> Any:
        """A model, chain or function has no schema that would keep the ids out of its output."""
        if not self.is_callable or not isinstance(input, Mapping):
            return input
        return {key: value for key, value in input.items() if key not in ("session_id", "user_id")}


class KeyedAdapter(Adapter):
    """An agent with a question under one key and an answer under another."""

    def __init__(self, graph: Graph, source: Any, options: Options) -> None:
        if not (options.input_key and options.output_key):
            raise InvalidInputError("input_key and output_key go together, and history_key needs both. Pass them.")
        self._input_key, self._output_key, self.key = options.input_key, options.output_key, options.history_key or ""
        super().__init__(graph, source)
        self.text_key = options.input_key
        self.merges, self.replaces, self.clears = False, True, False
        if self.placement(options.placement) != options.placement and not self.key and options.placement != "user":
            logger.warning(
                "With no history_key, this agent is given no memory. Pass one, or placement='inline' to put the "
                "memory in front of the question, or placement='none' if the agent reads current_recall()."
            )
        if not self.is_entrypoint and ROOT not in graph.channels:
            for option in ("input_key", "output_key", "history_key"):
                if (key := getattr(options, option)) and key not in graph.channels:
                    raise InvalidInputError(
                        f"{option}={key!r} is not in the agent's state. {suggestion(key, graph.stream_channels_list)}"
                    )

    def _keys(self) -> tuple[str, ...]:
        return self._input_key, self._output_key, self.key

    def placement(self, wanted: Placement) -> Placement:
        if self.key:
            return "exchange" if wanted == "user" else wanted
        return "inline" if wanted in ("user", "inline") else "none"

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

    def prepared(self, input: Any, new_id: Callable[[int], str], *, has_thread: bool) -> list[Any]:
        if not (items := self.asked(input)):
            raise InvalidInputError(f"The input has no {self._input_key!r}. Pass the question under that key.")
        return items

    def with_messages(self, input: Any, items: list[Any]) -> Any:
        return input


def _ends_with(channel: Any, writes: Sequence[tuple[str, str | None]], expected: list[tuple[str, str]]) -> bool:
    """Reducers are the user's own, so this tries a copy of the channel. A write with no text is a removal."""
    try:
        trial = channel.copy()
        for name, text in writes:
            trial.update([[RemoveMessage(name) if text is None else HumanMessage(text, id=name)]])
        return [(message.id, message.text) for message in trial.get()] == expected
    except Exception:  # A reducer that is not for messages can raise anything.
        return False


def adapt(agent: Any, options: Options) -> Adapter:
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
        return KeyedAdapter(graph, agent, options)
    if options.enabled and {"messages", ROOT}.isdisjoint(keys := private.input_keys(graph)):
        raise InvalidInputError(
            f"This graph takes no `messages`; its input keys are {', '.join(keys)}. Name the keys of its question, its "
            "answer and its history: "
            "with_memory(graph, input_key='question', output_key='answer', history_key='history')."
        )
    return Adapter(graph, agent)
