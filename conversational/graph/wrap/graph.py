"""`with_memory`: the graph `START → memory_recall → agent → memory_store → END`.

The agent is not nested in a node, as a subgraph would be: the caller's own loop drives it, between the two steps.
docs/architecture.md says why.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any, NoReturn, Self, Unpack

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_async_callback_manager_for_config, get_callback_manager_for_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from conversational import display
from conversational.backends import Location
from conversational.concurrency import in_thread, off_loop
from conversational.errors import InvalidInputError
from conversational.graph.turn import as_memory
from conversational.graph.wrap import langgraph_private as private
from conversational.graph.wrap.adapters import Adapter, adapt
from conversational.graph.wrap.call import Call
from conversational.graph.wrap.langgraph_private import Graph, Step
from conversational.graph.wrap.saver import Saver
from conversational.graph.wrap.self_check import check_langgraph
from conversational.graph.wrap.threads import ThreadEraser
from conversational.inputs import UNSET
from conversational.memory.memory import Id, Memory, Time
from conversational.memory.previewing import preview
from conversational.options import OptionArgs, Options
from conversational.records import Recall

# What may be set on a compiled graph, as a server sets its checkpointer. The wrapper passes these on to the agent.
_SETTINGS = (
    "checkpointer", "store", "cache", "interrupt_before_nodes", "interrupt_after_nodes", "step_timeout",
    "retry_policy", "cache_policy", "stream_mode", "stream_eager", "debug",
)  # fmt: skip


def _to_agent(method: str) -> Any:
    def delegate(self: MemoryGraph, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._configured(self._adapter.graph), method)(*args, **kwargs)

    delegate.__name__, delegate.__doc__ = method, getattr(CompiledStateGraph, method).__doc__
    return delegate


class MemoryGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """A wrapped agent. Its state, its history and its schemas are the agent's own."""

    memory: Memory
    _adapter: Adapter
    _hooked: Graph
    _options: Options

    get_state = _to_agent("get_state")
    aget_state = _to_agent("aget_state")
    get_state_history = _to_agent("get_state_history")
    aget_state_history = _to_agent("aget_state_history")
    bulk_update_state = _to_agent("bulk_update_state")
    abulk_update_state = _to_agent("abulk_update_state")
    clear_cache = _to_agent("clear_cache")
    aclear_cache = _to_agent("aclear_cache")
    get_input_schema = _to_agent("get_input_schema")
    get_output_schema = _to_agent("get_output_schema")
    get_output_jsonschema = _to_agent("get_output_jsonschema")

    def get_input_jsonschema(self, config: RunnableConfig | None = None) -> dict[str, Any]:
        schema = self._adapter.graph.get_input_jsonschema(config)
        ids = {name: {"title": name, "type": "string"} for name in ("session_id", "user_id")}
        return {**schema, "properties": ids | schema.get("properties", {})}

    def get_subgraphs(self, *, namespace: str | None = None, recurse: bool = False) -> Iterator[tuple[str, Any]]:
        if namespace is None:
            return super().get_subgraphs(recurse=recurse)
        return self._adapter.graph.get_subgraphs(namespace=namespace, recurse=recurse)

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        return private.altered(self, **(update or {}))

    def _configured(self, agent: Graph) -> Graph:
        """The agent with whatever has been set on the wrapper, as a server sets its checkpointer."""
        own: Any = {key: value for key, value in (self.config or {}).items() if key not in ("callbacks", "run_id")}
        config = private.merge_configs(agent.config, own)
        return private.altered(agent, config=config, **{name: getattr(self, name) for name in _SETTINGS})

    def _saver(self, loop: asyncio.AbstractEventLoop | None) -> Saver:
        """With a `get_state` that shows the channels that memory needs."""
        return Saver(private.altered(self._configured(self._hooked), stream_channels=self._adapter.channels), loop)

    def _begin(
        self,
        input: Any,
        config: RunnableConfig | None,
        arguments: dict[str, Any],
        loop: asyncio.AbstractEventLoop | None,
    ) -> Call:
        if arguments.get("output_keys") == self.output_channels:
            arguments = {**arguments, "output_keys": self._hooked.output_channels}
        agent = self._configured(self._hooked)
        return Call(self._adapter, agent, self._saver(loop), self.memory, self._options, input, config or {}, arguments)

    def _start_run(self, manager_for: Any, input: Any, config: RunnableConfig | None) -> Any:
        """Begin the root of the trace."""
        merged = private.ensure_config(self.config, config)
        name = merged.get("run_name", self.get_name())
        return manager_for(merged).on_chain_start(None, input, name=name, run_id=merged.get("run_id"))

    def _output(self, call: Call, report: dict[str, Any], arguments: dict[str, Any]) -> Any:
        is_whole_state = arguments.get("output_keys") in (None, self.output_channels)
        return call.relay.conclude(report if is_whole_state else None)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        call = self._begin(input, config, kwargs, None)
        run = self._start_run(get_callback_manager_for_config, input, config)
        try:
            Step("memory_recall", call.recall).invoke({}, {"callbacks": run.get_child()})
            chunks: Any = call.graph.stream(**call.agent_arguments(run.get_child()))
            with call.until_handoff(), closing(chunks):
                for chunk in chunks:
                    yield from call.relay.accept(chunk)
            report = Step("memory_store", call.finish).invoke({}, {"callbacks": run.get_child()})
        except BaseException as error:
            run.on_chain_error(error)
            if isinstance(error, Exception):
                call.delete_if_forgotten()
                yield from call.relay.release()
            else:
                call.abandon()
            raise
        run.on_chain_end(self._output(call, report, kwargs))
        if call.handoff:
            raise call.handoff
        yield from call.relay.release()

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        call = self._begin(input, config, kwargs, asyncio.get_running_loop())
        run = await self._start_run(get_async_callback_manager_for_config, input, config)
        try:
            await Step("memory_recall", call.recall).ainvoke({}, {"callbacks": run.get_child()})
            chunks: Any = call.graph.astream(**call.agent_arguments(run.get_child()))
            with call.until_handoff():
                async with aclosing(chunks):
                    async for chunk in chunks:
                        for ready in call.relay.accept(chunk):
                            yield ready
            report = await Step("memory_store", call.finish).ainvoke({}, {"callbacks": run.get_child()})
        except BaseException as error:
            if isinstance(error, Exception):
                await run.on_chain_error(error)
                await in_thread(call.delete_if_forgotten)
                for ready in call.relay.release():
                    yield ready
            else:
                await asyncio.shield(asyncio.gather(in_thread(call.abandon), run.on_chain_error(error)))
            raise
        await run.on_chain_end(self._output(call, report, kwargs))
        if call.handoff:
            raise call.handoff
        for ready in call.relay.release():
            yield ready

    def recall(self, question: str, *, session_id: Id, user_id: Id | None = None, **overrides: Any) -> Recall:
        """What a turn would get, under this wrap's options and any `overrides`. It writes nothing.

        It also takes `messages=` and `explain=`, as `memory.recall` does.
        """
        more = {name: overrides.pop(name) for name in ("messages", "explain") if name in overrides}
        options = Options.parse({**vars(self._options), **overrides})
        return preview(self.memory, question, options, session_id, user_id, **more)

    def forget(
        self,
        *,
        session_id: Id = UNSET,
        user_id: Id = UNSET,
        turn_id: str = UNSET,
        before: Time = UNSET,
        all_sessions: bool = UNSET,
        message_id: Id = UNSET,
        where: Mapping[str, Any] = UNSET,
        note_id: str = UNSET,
    ) -> int:
        """`memory.forget`, which also deletes the threads that hold what it erased. If it fails, call it again."""
        filters = {
            "session_id": session_id, "user_id": user_id, "turn_id": turn_id, "before": before,
            "all_sessions": all_sessions, "message_id": message_id, "where": where, "note_id": note_id,
        }  # fmt: skip
        return ThreadEraser(self.memory, self._saver(None), self._adapter, filters).forget()

    async def aforget(self, **filters: Any) -> int:
        """`forget`, through the checkpointer's async methods."""
        saver = self._saver(asyncio.get_running_loop())
        return await in_thread(ThreadEraser(self.memory, saver, self._adapter, filters).forget)

    def _view(self) -> display.View:
        inside = ", ".join(name for name in self._adapter.graph.nodes if name != START)
        options = [
            [name, repr(value)]
            for name, value in vars(self._options).items()
            if value is not None or name in self._options.for_recall()
        ]
        shown = [
            row for row in options if row[0] in self._options.for_recall() or row[1] != repr(getattr(Options, row[0]))
        ]
        return display.View(
            f"{self.name}, with {repr(self.memory)[1:-1]}",
            [display.Table("", ["option", "value"], shown)],
            ["START", "memory_recall", f"agent ({inside})", "memory_store", "END"],
        )

    def __repr__(self) -> str:
        return self._view().text()

    def _repr_html_(self) -> str:
        return self._view().html()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        """LangGraph's own sends the graph to a web service to be drawn."""
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


def with_memory(
    agent: Any,
    memory: Memory | Location = None,
    *,
    checkpointer: Checkpointer = None,
    name: str | None = None,
    **options: Unpack[OptionArgs],
) -> MemoryGraph:
    """Give an agent short- and long-term memory. Call the result as you called the agent, with a `session_id`.

    Args:
        agent: A LangGraph graph, a chat model, a chain or a function. One that is wrapped already is wrapped anew.
        memory: A `Memory`, or the location of a `VectorMemory`. None is an in-process one.
        checkpointer: Replaces the agent's own.
        name: Replaces the agent's own.
        **options: See docs/options.md. By default a turn gets the last 5 messages and up to 5 relevant older ones.
    """
    chosen = off_loop(partial(Options.parse, options))
    check_langgraph()
    config = None
    if isinstance(agent, MemoryGraph):
        config, name = agent.config, name or agent.name
        checkpointer = agent.checkpointer if checkpointer is None else checkpointer
        agent = agent._adapter.source
    adapter = off_loop(partial(adapt, agent, chosen))
    if not isinstance(checkpointer, BaseCheckpointSaver | bool | None):
        raise InvalidInputError("checkpointer must be a LangGraph checkpointer, such as InMemorySaver().")
    if not isinstance(name, str | None):
        raise InvalidInputError("name must be a string.")
    inner = adapter.graph

    settings = {setting: getattr(inner, setting, None) for setting in (*_SETTINGS, "stream_transformers")}
    graph = private.as_instance(MemoryGraph, off_loop(partial(_outline, inner, name)), **settings)
    if checkpointer is not None:
        graph.checkpointer = checkpointer
    # The agent's own callbacks stay with the agent.
    agents_config: Any = {key: value for key, value in (inner.config or {}).items() if key != "callbacks"}
    graph.config = config or agents_config
    graph._hooked = private.with_hooks(inner)
    graph.memory, graph._adapter, graph._options = as_memory(memory, chosen), adapter, chosen
    return graph


def _outline(agent: Graph, name: str | None) -> Graph:
    """The three steps as LangGraph draws them. `MemoryGraph.stream` runs them, and not this graph's own loop."""
    state: Any = dict
    builder = StateGraph(state, context_schema=agent.context_schema)
    builder.add_sequence([(step, _only_drawn) for step in ("memory_recall", "agent", "memory_store")])
    outline = builder.add_edge(START, "memory_recall").add_edge("memory_store", END).compile(name=name or agent.name)
    private.show_inside(outline, "agent", agent)
    return outline


def _only_drawn(state: Any) -> NoReturn:
    raise InvalidInputError(
        "A wrapped graph's builder only describes it, and cannot be compiled again. Compile the agent's own builder, "
        "and wrap the result; or pass checkpointer= to with_memory."
    )
