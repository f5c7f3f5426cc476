"""All that `with_memory` knows of LangGraph's and LangChain's internals. `self_check.py` tries them on first use."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.constants import END, START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.pregel import Pregel

from conversational.concurrency import in_thread
from conversational.errors import unsupported_langgraph

try:
    from langgraph._internal._config import ensure_config, merge_configs
    from langgraph._internal._constants import (
        CONFIG_KEY_CHECKPOINTER,
        CONFIG_KEY_DURABILITY,
        CONFIG_KEY_RUNTIME,
        CONFIG_KEY_TASK_ID,
        PREVIOUS,
        PUSH,
    )
    from langgraph._internal._runnable import RunnableCallable, coerce_to_runnable
    from langgraph.graph._branch import BranchSpec
    from langgraph.pregel._read import ChannelRead
except ImportError as error:
    raise unsupported_langgraph() from error

__all__ = ["PREVIOUS", "RunnableCallable", "coerce_to_runnable", "ensure_config", "merge_configs"]

Graph = Pregel[Any, Any, Any, Any]
G = TypeVar("G", bound=Graph)

ROOT, INTERRUPT = "__root__", "__interrupt__"
# LangGraph leaves keys with this prefix out of checkpoints, traces and debug streams.
CALL_KEY = "__pregel_conversational_call"
# An `InMemorySaver`'s tables whose keys begin with a thread's id. The oldest supported LangGraph has the first two.
_BY_THREAD = ("writes", "blobs", "transcripts", "transcript_entries")


def altered(graph: G, **attributes: Any) -> G:
    """Unlike `Pregel.copy`, this keeps private attributes, and does not validate again."""
    clone = copy.copy(graph)
    vars(clone).update(attributes)
    return clone


def as_instance(kind: type[G], graph: Graph, **attributes: Any) -> G:
    """The graph as an object of a subclass, which is not constructed."""
    clone = kind.__new__(kind)
    vars(clone).update(vars(graph), **attributes)
    return clone


def show_inside(outline: Graph, node: str, agent: Graph) -> None:
    """Have LangGraph draw and list `agent` as the node's subgraph."""
    outline.nodes[node].subgraphs = [agent]


class Step(Runnable[Any, Any]):
    """Runs `work` as a named step of the trace, with its result for the step's output."""

    def __init__(self, name: str, work: Callable[[], Any]) -> None:
        self.name, self._work = name, work

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._call_with_config(lambda _: self._work(), input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._acall_with_config(lambda _: in_thread(self._work), input, config)


def namespace_of(config: RunnableConfig) -> str:
    """What tells a nested call from every other, and is the same when it is resumed."""
    return str(config["configurable"]["checkpoint_ns"])


def is_nested(config: RunnableConfig | None) -> bool:
    return CONFIG_KEY_TASK_ID in (config or {}).get("configurable", {})


def checkpointer_of(graph: Graph, config: RunnableConfig) -> BaseCheckpointSaver[Any] | None:
    """The graph's own, or the one that a server or an enclosing graph passes."""
    saver = config.get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER, graph.checkpointer)
    return saver if graph.checkpointer is not False and isinstance(saver, BaseCheckpointSaver) else None


def keeps_thread(graph: Graph, config: RunnableConfig) -> bool:
    """Whether the graph's state outlives a call."""
    if is_nested(config) and graph.checkpointer is not True:
        return False
    return checkpointer_of(graph, config) is not None


def is_entrypoint(graph: Graph) -> bool:
    return graph.output_channels == END and PREVIOUS in graph.channels


def input_keys(graph: Graph) -> Collection[str]:
    builder = getattr(graph, "builder", None)
    if builder is not None:
        return list(builder.schemas[builder.input_schema])
    return [ROOT] if graph.input_channels == START else graph.input_channels


def replacing_keys(graph: Graph) -> frozenset[str]:
    return frozenset(key for key, channel in graph.channels.items() if isinstance(channel, LastValue))


def read_channels(node_config: RunnableConfig, keys: Collection[str]) -> Mapping[str, Any]:
    """The graph's state now, through the config of any of its nodes, even after the run has ended."""
    values: Mapping[str, Any] = ChannelRead.do_read(node_config, select=list(keys))
    return values


def was_sent(config: RunnableConfig) -> bool:
    """Whether the node runs on the argument of a `Send`, rather than on the state."""
    return bool(config.get("metadata", {}).get("langgraph_path", [None])[0] == PUSH)


def spare_inner_checkpoints(config: RunnableConfig) -> None:
    """Graphs called from inside this node save their state only if they are interrupted or fail."""
    config["configurable"] = {**config["configurable"], CONFIG_KEY_DURABILITY: "exit"}


def change_previous(config: RunnableConfig, change: Callable[[Any], Any]) -> None:
    """Change what an `@entrypoint` gets as `previous`, through the config of its node."""
    runtime = config["configurable"][CONFIG_KEY_RUNTIME]
    changed = runtime.override(previous=change(runtime.previous))
    config["configurable"] = {**config["configurable"], CONFIG_KEY_RUNTIME: changed}


def thread_ids(saver: Any, after: str, limit: int, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> list[str] | None:
    """The next of a checkpointer's thread ids in order, or None if it is not one of LangGraph's own."""
    kinds = {base.__name__ for base in type(saver).__mro__}
    query = "SELECT DISTINCT thread_id FROM checkpoints WHERE thread_id > {0} ORDER BY thread_id LIMIT {0}"

    async def from_sqlite() -> Any:
        await saver.setup()
        async with saver.lock:
            return await saver.conn.execute_fetchall(query.format("?"), (after, limit))

    async def from_postgres() -> Any:
        async with saver._cursor() as cursor:
            return await (await cursor.execute(query.format("%s"), (after, limit))).fetchall()

    if "InMemorySaver" in kinds:
        return sorted(name for name in list(saver.storage) if name > after)
    if "SqliteSaver" in kinds:
        with saver.cursor(transaction=False) as cursor:
            return [row[0] for row in cursor.execute(query.format("?"), (after, limit))]
    if "AsyncSqliteSaver" in kinds:
        return [row[0] for row in wait(from_sqlite())]
    if "PostgresSaver" in kinds and hasattr(saver, "_cursor"):
        with saver._cursor() as cursor:
            return [row["thread_id"] for row in cursor.execute(query.format("%s"), (after, limit))]
    if "AsyncPostgresSaver" in kinds and hasattr(saver, "_cursor"):
        return [row["thread_id"] for row in wait(from_postgres())]
    return None


def delete_from_memory(saver: Any, thread_id: str) -> bool:
    """Delete a thread of an `InMemorySaver`. False, with nothing done, if the checkpointer deletes in another way.

    Its `delete_thread` copies the keys of all threads, and fails halfway if another turn writes meanwhile. So the
    known tables are dealt with here. For any other, that method runs on a plain twin in which the known ones are empty.
    """
    for method in ("delete_thread", "adelete_thread"):
        if getattr(getattr(saver, method), "__func__", None) is not getattr(InMemorySaver, method):
            return False
    saver.storage.pop(thread_id, None)
    _delete_from_tables(saver, thread_id)
    twin = InMemorySaver()
    vars(twin).update({name: value for name, value in vars(saver).items() if name not in ("storage", *_BY_THREAD)})
    twin.delete_thread(thread_id)
    return True


def delete_remains(saver: Any, thread_id: str) -> None:
    """Delete what an `InMemorySaver` still has of a thread whose checkpoints have gone, without waiting for a retry."""
    if isinstance(saver, InMemorySaver) and not any(saver.storage.get(thread_id, {}).values()):
        _delete_from_tables(saver, thread_id)


def _delete_from_tables(saver: InMemorySaver, thread_id: str) -> None:
    for name in _BY_THREAD:
        table = getattr(saver, name, {})
        try:
            keys = [key for key in table if key[0] == thread_id]
        except RuntimeError:  # Another turn has written meanwhile. Copying the keys takes room, but is one step.
            keys = [key for key in list(table.keys()) if key[0] == thread_id]
        for key in keys:
            table.pop(key, None)


@dataclass(frozen=True)
class NodeInfo:
    """What is known of a hooked node or conditional edge."""

    # Whether it is a node of the wrapped graph itself, so that the graph's state can be read through it.
    top_level: bool
    # The state keys that it reads, and those that a write replaces whole.
    reads: Collection[str]
    replacing: Collection[str]
    # False where memory enters further in: at a subgraph's own nodes, or at `create_agent`'s model call.
    sees_memory: bool
    is_edge: bool = False


class Hooks(Protocol):
    """What a hooked graph calls while it runs. It finds the object in its config, under `CALL_KEY`."""

    def running(self) -> AbstractContextManager[None]: ...

    def before_node(self, node: NodeInfo, state: Any, config: RunnableConfig) -> Any: ...

    def after_node(self, node: NodeInfo, update: Any) -> Any: ...

    def before_model(self, request: Any, middleware: Sequence[object]) -> Any: ...

    def hide(self, value: Any) -> Any: ...


def with_hooks(graph: G, *, top_level: bool = True) -> G:
    """The same graph, with the same channels and checkpoints, whose nodes, edges and model call go through `Hooks`."""
    replacing, nodes = replacing_keys(graph), {}
    hooked_model = _hooked_model_node(graph)
    for name, node in graph.nodes.items():
        reads = [node.channels] if isinstance(node.channels, str) else node.channels
        info = NodeInfo(top_level, reads, replacing, sees_memory=hooked_model is None)
        edge = replace(info, top_level=False, is_edge=True)
        bound: Any = hooked_model if name == "model" and hooked_model else node.bound
        if isinstance(bound, Pregel) and not hasattr(bound, "memory") and not is_entrypoint(bound):
            bound = _Hooked(with_hooks(bound, top_level=False), replace(info, sees_memory=False))
        elif name != START:
            bound = _Hooked(bound, info)
        nodes[name] = node.copy({"bound": bound, "writers": [_hooked_edge(writer, edge) for writer in node.writers]})
    return altered(graph, nodes=nodes)


class _Hooked(Runnable[Any, Any]):
    """Passes a node's input and output through the hooks. It leaves no run of its own in a trace."""

    def __init__(self, inner: Runnable[Any, Any], info: NodeInfo) -> None:
        self._inner, self._info = inner, info
        self.name = inner.get_name()

    @contextmanager
    def _hooked(self, state: Any, config: Any) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
        hooks: Hooks = config["configurable"][CALL_KEY]
        try:
            with hooks.running():
                yield hooks.before_node(self._info, state, config), lambda update: hooks.after_node(self._info, update)
        except ParentCommand as command:
            command.args = (hooks.after_node(self._info, command.args[0]),)
            raise
        except GraphInterrupt as interrupt:
            interrupt.args = hooks.hide(interrupt.args)
            raise

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._hooked(input, config) as (state, after):
            return after(self._inner.invoke(state, config, **kwargs))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._hooked(input, config) as (state, after):
            return after(await self._inner.ainvoke(state, config, **kwargs))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        with self._hooked(input, config) as (state, after):
            async for chunk in self._inner.astream(state, config, **kwargs):
                yield after(chunk)


def _hooked_edge(writer: Any, info: NodeInfo) -> Any:
    branch = getattr(getattr(writer, "func", None), "__self__", None)
    if not isinstance(branch, BranchSpec):
        return writer
    branch, writer = branch._replace(path=_Hooked(branch.path, info)), copy.copy(writer)
    writer.func, writer.afunc = branch._route, branch._aroute
    return writer


def may_have_agents() -> bool:
    """Whether any graph can have come from `create_agent`, which takes a while to import."""
    return "langchain.agents" in sys.modules


def _is_made_by_create_agent(function: Any) -> bool:
    """If LangChain moves that function out of `create_agent`, the self-check fails."""
    is_inside = getattr(function, "__qualname__", "").startswith("create_agent.<locals>.")
    return is_inside and function.__module__.startswith("langchain.")


def _hooked_model_node(graph: Graph) -> Any:
    """`create_agent`'s model node, with `before_model` inside all its middleware. None for any other graph.

    A compiled agent keeps no list of its middleware to add to. So its node is copied, with another function in the
    place of the one that calls the model.
    """
    node: Any = graph.nodes["model"].bound if "model" in graph.nodes else None
    if not _is_made_by_create_agent(getattr(node, "func", None)):
        return None
    hooks = (getattr(other.bound, "func", None) for other in graph.nodes.values())
    middleware = list({id(hook.__self__): hook.__self__ for hook in hooks if hasattr(hook, "__self__")}.values())  # type: ignore[union-attr]

    def hooked(function: Any, name: str) -> Any:
        if name not in function.__code__.co_freevars:
            raise unsupported_langgraph()
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        call_model = cells[name].cell_contents
        cells[name] = types.CellType(
            lambda request: call_model(get_config()["configurable"][CALL_KEY].before_model(request, middleware))
        )
        return types.FunctionType(function.__code__, function.__globals__, function.__name__, None, (*cells.values(),))

    node = copy.copy(node)
    node.func, node.afunc = hooked(node.func, "_execute_model_sync"), hooked(node.afunc, "_execute_model_async")
    return node
