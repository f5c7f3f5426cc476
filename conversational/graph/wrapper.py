"""`with_memory`: the graph `START → memory_recall → agent → memory_store → END`.

The agent is not nested in a node, as a subgraph would be. The `agent` step starts it, and the caller's own loop
drives it before `memory_store` runs. So it keeps its thread, its checkpoints and its stream exactly as when it runs
bare, and nothing runs ahead of the caller.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from typing import Any, Self, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer, ensure_valid_checkpointer

from conversational import display
from conversational.backends import Location
from conversational.errors import InvalidInputError
from conversational.graph import internals
from conversational.graph.agents import Agent, adapt
from conversational.graph.internals import Graph, RunnableCallable
from conversational.graph.run import Run
from conversational.graph.steps import Call, RecallStep, StoreStep, agent_step
from conversational.graph.turn import as_memory
from conversational.memory.memory import Memory
from conversational.options import OptionArgs, Options


def _to_agent(method: str) -> Any:
    def delegate(self: MemoryGraph, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._configured(self._agent.graph), method)(*args, **kwargs)

    delegate.__name__, delegate.__doc__ = method, getattr(CompiledStateGraph, method).__doc__
    return delegate


class MemoryGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """A wrapped agent. Its state, its history and its schemas are the agent's own."""

    memory: Memory
    _agent: Agent
    _lensed: Graph
    _options: Options
    _source: Any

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
        schema = self._agent.graph.get_input_jsonschema(config)
        ids = {name: {"title": name, "type": "string"} for name in ("session_id", "user_id")}
        return {**schema, "properties": ids | schema.get("properties", {})}

    def get_subgraphs(self, *, namespace: str | None = None, recurse: bool = False) -> Iterator[tuple[str, Any]]:
        if namespace is None:
            return super().get_subgraphs(recurse=recurse)
        return self._agent.graph.get_subgraphs(namespace=namespace, recurse=recurse)

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        return internals.altered(self, **(update or {}))

    def _configured(self, agent: Graph) -> Graph:
        """The agent with whatever has been set on the wrapper, as a server sets its checkpointer."""
        own: Any = {key: value for key, value in (self.config or {}).items() if key not in ("callbacks", "run_id")}
        config = internals.merge_configs(agent.config, own) if own else agent.config
        return internals.altered(
            agent, checkpointer=self.checkpointer, store=self.store, cache=self.cache, config=config
        )

    def _begin(self, input: Any, config: RunnableConfig | None, arguments: dict[str, Any]) -> Call:
        keys = arguments.get("output_keys")
        if keys == self.output_channels:
            arguments["output_keys"] = self._lensed.output_channels
        run = Run(self._agent, self._configured(self._lensed), self.memory, self._options, input, config or {})
        return Call(run, config or {}, arguments, reports=keys in (None, self.output_channels))

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        call = self._begin(input, config, kwargs)
        steps: Any = super().stream(**call.for_wrapper())
        with closing(steps):
            try:
                for _ in steps:
                    if arguments := call.for_agent():
                        chunks: Any = call.run.graph.stream(**arguments)
                        with call.until_handoff(), closing(chunks):
                            for chunk in chunks:
                                yield from call.relay.accept(chunk)
            except Exception as error:
                with suppress(Exception):
                    steps.throw(error)  # So that the wrapper's trace ends with the real error.
                yield from call.relay.release()
                raise
        if call.handoff:
            raise call.handoff
        yield from call.relay.release()

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        call = self._begin(input, config, kwargs)
        steps: Any = super().astream(**call.for_wrapper())
        async with aclosing(steps):
            try:
                async for _ in steps:
                    if arguments := call.for_agent():
                        chunks: Any = call.run.graph.astream(**arguments)
                        with call.until_handoff():
                            async with aclosing(chunks):
                                async for chunk in chunks:
                                    for ready in call.relay.accept(chunk):
                                        yield ready
            except Exception as error:
                with suppress(Exception):
                    await steps.athrow(error)
                for ready in call.relay.release():
                    yield ready
                raise
        if call.handoff:
            raise call.handoff
        for ready in call.relay.release():
            yield ready

    def _view(self) -> display.View:
        inside = ", ".join(name for name in self._agent.graph.nodes if name != START)
        options = [
            [name, repr(value)]
            for name, value in vars(self._options).items()
            if value is not None or "_key" not in name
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
    chosen = Options.parse(options)
    config = None
    if isinstance(agent, MemoryGraph):
        config, name = agent.config, name or agent.name
        checkpointer = agent.checkpointer if checkpointer is None else checkpointer
        agent = agent._source
    adapted = adapt(agent, chosen)
    try:
        ensure_valid_checkpointer(checkpointer)
    except TypeError:
        raise InvalidInputError("checkpointer must be a LangGraph checkpointer, such as InMemorySaver().") from None
    if not isinstance(name, str | None):
        raise InvalidInputError("name must be a string.")
    opened, inner = as_memory(memory, chosen), adapted.graph

    state: Any = dict
    builder = StateGraph(state, context_schema=inner.context_schema)
    builder.add_node("memory_recall", RecallStep(opened, **options))
    builder.add_node("agent", RunnableCallable(agent_step, name="agent", trace=False))
    builder.add_node("memory_store", StoreStep(opened, **options))
    for source, target in (
        (START, "memory_recall"),
        ("memory_recall", "agent"),
        ("agent", "memory_store"),
        ("memory_store", END),
    ):
        builder.add_edge(source, target)
    compiled = builder.compile(name=name or inner.name, store=inner.store, cache=inner.cache)
    compiled.nodes["agent"].subgraphs = [inner]

    graph = MemoryGraph.__new__(MemoryGraph)
    vars(graph).update(vars(compiled))
    graph.checkpointer = inner.checkpointer if checkpointer is None else checkpointer
    graph.config, graph.stream_transformers = config, inner.stream_transformers
    graph.memory, graph._agent, graph._options, graph._source = opened, adapted, chosen, agent
    graph._lensed = internals.with_lenses(inner) if chosen.enabled else inner
    return graph
