"""Try LangGraph's private parts once in a process, so that a release which changes them fails loudly."""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import Callable, Sequence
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
        self.middleware: Sequence[object] = ()

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_node(self, node: private.NodeInfo, state: Any, config: RunnableConfig) -> Any:
        self.calls.append("edge" if node.is_edge else "node")
        if not node.is_edge:
            self.config = config
        return state

    def after_node(self, node: private.NodeInfo, update: Any) -> Any:
        return update if node.is_edge or not node.sees_memory else {"messages": ["changed"]}

    def before_model(self, request: Any, middleware: Sequence[object]) -> Any:
        self.middleware = middleware
        return request.override(messages=[HumanMessage("shown")])

    def hide(self, value: Any) -> Any:
        return value


def check_langgraph() -> None:
    _check(_hooks_work)
    if private.may_have_agents():
        _check(_model_hook_works)


@functools.cache
def _check(trial: Callable[[], bool]) -> None:
    try:
        works = off_loop(lambda: contextvars.Context().run(trial))
    except Exception as error:  # Whatever it is, it comes from a part that has changed.
        raise unsupported_langgraph() from error
    if not works:
        raise unsupported_langgraph()


def _model_hook_works() -> bool:
    """Whether the hook comes between a real `create_agent`'s middleware and its model, sync and async."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import PIIMiddleware
    from langchain_core.language_models import ParrotFakeChatModel

    guard, hooks = PIIMiddleware("email"), _Recorder()
    graph = private.with_hooks(create_agent(ParrotFakeChatModel(cache=False), middleware=[guard]))
    given: Any = {"messages": ["given"]}
    config: RunnableConfig = {"configurable": {private.CALL_KEY: hooks}}
    with tracing_context(enabled=False):
        results = [graph.invoke(given, config), asyncio.run(graph.ainvoke(given, config))]
    return all(result["messages"][-1].text == "shown" for result in results) and guard in hooks.middleware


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
