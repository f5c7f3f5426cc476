"""Try LangGraph's private parts once in a process, so that a release which changes them fails loudly."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langsmith import tracing_context

from conversational.concurrency import off_loop
from conversational.errors import unsupported_langgraph
from conversational.graph.wrap import langgraph_private as private


class _Recorder:
    """Hooks that note where they are called."""

    def __init__(self) -> None:
        self.calls: list[str] = []

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_node(self, node: private.NodeInfo, state: Any, config: RunnableConfig) -> Any:
        self.calls.append("edge" if node.is_edge else "node")
        if not node.is_edge:
            self.config = config
        return state

    def after_node(self, node: private.NodeInfo, update: Any) -> Any:
        return update if node.is_edge else {"messages": ["changed"]}

    def before_model(self, request: Any, middleware: Sequence[object]) -> Any:
        return request

    def hide(self, value: Any) -> Any:
        return value


@functools.cache
def check_langgraph() -> None:
    try:
        works = off_loop(lambda: contextvars.Context().run(_hooks_work))
    except Exception as error:  # Whatever it is, it comes from a part that has changed.
        raise unsupported_langgraph() from error
    if not works:
        raise unsupported_langgraph()


def _hooks_work() -> bool:
    builder = StateGraph(MessagesState).add_node("node", lambda state: {}).add_edge(START, "node")
    graph = private.with_hooks(builder.add_conditional_edges("node", lambda state: END).compile(InMemorySaver()))
    hooks = _Recorder()
    config = private.ensure_config({"configurable": {"thread_id": "check", "kept": "yes", private.CALL_KEY: hooks}})
    with tracing_context(enabled=False):
        graph.invoke({"messages": [HumanMessage("given")]}, config)
    metadata: Any = graph.get_state(config).metadata
    return (
        hooks.calls == ["node", "edge"]
        and [m.text for m in private.read_channels(hooks.config, ["messages"])["messages"]] == ["given", "changed"]
        and private.is_nested(hooks.config)
        and private.keeps_thread(graph, config)
        and metadata.get("kept") == "yes"
        and private.CALL_KEY not in metadata
    )
