"""See each tool call of a turn, at any depth, through LangChain's callbacks.

LangChain adds the handler in a registered context variable to every run that starts in that context. The wrapper and
the middleware set one around the agent's work. The nodes run beside the agent and not around it, so for them a handler
is always on, and finds the turn among a call's ancestors.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from conversational.graph.actions import Outcome
from conversational.graph.state import fields_of
from conversational.graph.turn_messages import is_handoff
from conversational.messages import as_message, text_of

Keep = Callable[[Outcome], None]


class _Quiet(BaseCallbackHandler):
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True


class ToolWatcher(_Quiet):
    """`keeper_of` says who is to be told of a call that has this parent run. An async run calls it in a thread."""

    ignore_chain = True

    def __init__(self, keeper_of: Callable[[UUID | None], Keep | None]) -> None:
        self._keeper_of = keeper_of
        self._running: dict[UUID, tuple[Keep, Outcome]] = {}

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        **more: Any,
    ) -> None:
        if keep := self._keeper_of(parent_run_id):
            arguments = {"input": input_str} if more.get("inputs") is None else dict(more["inputs"])
            self._running[run_id] = keep, Outcome(serialized["name"], arguments, more.get("tool_call_id"), "")

    def on_tool_end(self, output: Any, *, run_id: UUID, **more: Any) -> None:
        if run_id in self._running:
            keep, call = self._running.pop(run_id)
            if (result := _result_in(output, call.call_id)) and not is_handoff(result):
                keep(call._replace(result=text_of(result), has_failed=result.status == "error"))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if run_id in self._running:
            keep, call = self._running.pop(run_id)
            if not isinstance(error, GraphBubbleUp):  # It has only paused, or handed off.
                keep(call._replace(result=f"{type(error).__name__}: {error}", has_failed=True))


def _result_in(output: Any, call_id: str | None) -> ToolMessage | None:
    """None for a `Command` that only sends the graph elsewhere."""
    if isinstance(output, list) and output and all(isinstance(item, Command | ToolMessage) for item in output):
        return next(filter(None, (_result_in(item, call_id) for item in output)), None)
    if isinstance(output, ToolMessage):
        return output
    if not isinstance(output, Command):
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False, default=str, skipkeys=True)
        return ToolMessage(text, tool_call_id="")
    written = [item for value in fields_of(output.update).values() if isinstance(value, list) for item in value]
    results = (message for message in map(as_message, reversed(written)) if isinstance(message, ToolMessage))
    return next((result for result in results if result.tool_call_id == call_id), None)


@functools.cache
def _current_watcher() -> ContextVar[ToolWatcher | None]:
    watcher: ContextVar[ToolWatcher | None] = ContextVar("conversational_watcher", default=None)
    register_configure_hook(watcher, inheritable=True)
    return watcher


@contextmanager
def watching(watcher: ToolWatcher) -> Iterator[None]:
    token = _current_watcher().set(watcher)
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned async generator is closed in another context.
            _current_watcher().reset(token)


class RunTree(_Quiet):
    """The runs that are under way in this process, by their ids alone, and the keepers that graphs among them have."""

    run_inline = True

    def __init__(self) -> None:
        self._parents: dict[UUID, UUID | None] = {}
        self._keepers: dict[UUID, Keep] = {}

    def on_chain_start(
        self, serialized: Any, inputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None, **more: Any
    ) -> None:
        self._parents[run_id] = parent_run_id

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **more: Any) -> None:
        self._parents.pop(run_id, None)
        self._keepers.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        self.on_chain_end(None, run_id=run_id)

    def on_tool_start(
        self, serialized: Any, input_str: str, *, run_id: UUID, parent_run_id: UUID | None = None, **more: Any
    ) -> None:
        self._parents[run_id] = parent_run_id

    def on_tool_end(self, output: Any, *, run_id: UUID, **more: Any) -> None:
        self._parents.pop(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        self._parents.pop(run_id, None)

    def watch_graph_of(self, node_run: UUID | None, keep: Keep) -> None:
        if node_run and (graph_run := self._parents.get(node_run)):
            self._keepers[graph_run] = keep

    def keeper_of(self, run: UUID | None) -> Keep | None:
        while run and run not in self._keepers:
            run = self._parents.get(run)
        return self._keepers.get(run) if run else None


@functools.cache
def run_tree() -> RunTree:
    """From the first call on, it sees every run that starts."""
    tree = RunTree()
    for handler in (tree, ToolWatcher(tree.keeper_of)):
        register_configure_hook(ContextVar("conversational_nodes", default=handler), inheritable=True)
    return tree
