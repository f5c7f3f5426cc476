"""LangGraph's private modules are imported here alone. The differential tests pin what is used of them."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal import _constants as names
from langgraph._internal._config import ensure_config, merge_configs
from langgraph._internal._runnable import RunnableCallable, coerce_to_runnable
from langgraph.channels import BinaryOperatorAggregate, LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import END, START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.graph._branch import BranchSpec
from langgraph.pregel import Pregel
from langgraph.pregel._messages import _is_add_messages
from langgraph.pregel._read import ChannelRead

__all__ = ["RunnableCallable", "coerce_to_runnable", "ensure_config", "merge_configs"]

Graph = Pregel[Any, Any, Any, Any]
G = TypeVar("G", bound=Graph)

ROOT = "__root__"
PREVIOUS = names.PREVIOUS
# LangGraph leaves keys with this prefix out of checkpoints, traces and debug streams.
RUN_KEY = "__pregel_conversational_run"
WRAPPER_KEY = "__pregel_conversational_wrapper"
# A checkpoint coordinate stops an enclosing graph's config from being inherited.
DETACHED = {names.CONFIG_KEY_CHECKPOINTER: None, names.CONFIG_KEY_CHECKPOINT_MAP: {"memory": ""}}


def altered(graph: G, **attributes: Any) -> G:
    """Unlike `Pregel.copy`, this keeps private attributes, and does not validate again."""
    clone = copy.copy(graph)
    vars(clone).update(attributes)
    return clone


def is_nested(config: RunnableConfig | None) -> bool:
    return names.CONFIG_KEY_TASK_ID in (config or {}).get("configurable", {})


def is_checkpointed(config: RunnableConfig) -> bool:
    return config.get("configurable", {}).get(names.CONFIG_KEY_CHECKPOINTER) is not None


def keeps_thread(graph: Graph, config: RunnableConfig) -> bool:
    """Whether the graph's state outlives a call."""
    if is_nested(config) and graph.checkpointer is not True:
        return False
    return isinstance(graph._resolve_checkpointer(config), BaseCheckpointSaver)


def is_entrypoint(graph: Graph) -> bool:
    return graph.output_channels == END and PREVIOUS in graph.channels


def input_keys(graph: Graph) -> Collection[str]:
    builder = getattr(graph, "builder", None)
    if builder is not None:
        return list(builder.schemas[builder.input_schema])
    return [ROOT] if graph.input_channels == START else graph.input_channels


def merges_by_id(channel: object) -> bool:
    if isinstance(channel, BinaryOperatorAggregate):
        return _is_add_messages(channel.operator)
    return type(channel).__name__ == "TranscriptChannel"


def replacing_keys(graph: Graph) -> frozenset[str]:
    return frozenset(key for key, channel in graph.channels.items() if isinstance(channel, LastValue))


def read_channels(node_config: RunnableConfig, keys: Collection[str]) -> Mapping[str, Any]:
    """The graph's state now, through the config of any of its nodes, even after the run has ended."""
    values: Mapping[str, Any] = ChannelRead.do_read(node_config, select=list(keys))
    return values


@dataclass(frozen=True)
class Site:
    """What a lens knows of the node or the conditional edge that it is on."""

    top_level: bool
    reads: Collection[str]
    replacing: Collection[str]
    is_edge: bool = False
    has_own_lenses: bool = False


class Viewer(Protocol):
    def enter(self, site: Site, state: Any, config: RunnableConfig) -> Any: ...

    def leave(self, site: Site, update: Any) -> Any: ...

    def hide(self, value: Any) -> Any: ...


def was_sent(config: RunnableConfig) -> bool:
    """Whether the node runs on the argument of a `Send`, rather than on the state."""
    return bool(config.get("metadata", {}).get("langgraph_path", [None])[0] == names.PUSH)


def spare_inner_checkpoints(config: RunnableConfig) -> None:
    """Graphs called from inside this node save their state only if they are interrupted or fail."""
    config["configurable"] = {**config["configurable"], names.CONFIG_KEY_DURABILITY: "exit"}


class _Lens(Runnable[Any, Any]):
    """Passes a node's input and output through the running turn. It leaves no run of its own in a trace."""

    def __init__(self, inner: Runnable[Any, Any], site: Site) -> None:
        self._inner, self._site = inner, site
        self.name = inner.get_name()

    @contextmanager
    def _viewing(self, state: Any, config: Any) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
        viewer: Viewer = config["configurable"][RUN_KEY]
        try:
            yield viewer.enter(self._site, state, config), lambda update: viewer.leave(self._site, update)
        except ParentCommand as command:
            command.args = (viewer.leave(self._site, command.args[0]),)
            raise
        except GraphInterrupt as interrupt:
            interrupt.args = viewer.hide(interrupt.args)
            raise

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._viewing(input, config) as (state, leave):
            return leave(self._inner.invoke(state, config, **kwargs))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with self._viewing(input, config) as (state, leave):
            return leave(await self._inner.ainvoke(state, config, **kwargs))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        with self._viewing(input, config) as (state, leave):
            async for chunk in self._inner.astream(state, config, **kwargs):
                yield leave(chunk)


def with_lenses(graph: G, *, top_level: bool = True) -> G:
    """The same graph, with the same channels and checkpoints, but with a lens on each node and conditional edge."""
    replacing, nodes = replacing_keys(graph), {}
    for name, node in graph.nodes.items():
        site = Site(top_level, [node.channels] if isinstance(node.channels, str) else node.channels, replacing)
        bound: Any = node.bound
        if isinstance(bound, Pregel) and not hasattr(bound, "memory") and not is_entrypoint(bound):
            bound = with_lenses(bound, top_level=False)
            bound = _Lens(bound, replace(site, has_own_lenses=True))
        elif name != START:
            bound = _Lens(bound, site)
        edge = replace(site, top_level=False, is_edge=True)
        nodes[name] = node.copy({"bound": bound, "writers": [_edge_with_lens(writer, edge) for writer in node.writers]})
    return altered(graph, nodes=nodes)


def _edge_with_lens(writer: Any, site: Site) -> Any:
    branch = getattr(getattr(writer, "func", None), "__self__", None)
    if not isinstance(branch, BranchSpec):
        return writer
    branch, writer = branch._replace(path=_Lens(branch.path, site)), copy.copy(writer)
    writer.func, writer.afunc = branch._route, branch._aroute
    return writer
