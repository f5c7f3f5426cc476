"""The wrapper's three steps, and the state of one call as it passes through them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.types import Command, StateSnapshot

from conversational.concurrency import in_thread
from conversational.graph import internals
from conversational.graph.internals import WRAPPER_KEY
from conversational.graph.nodes import MemoryRecall, MemoryStore
from conversational.graph.relay import Relay
from conversational.graph.run import Run


class Call:
    """`arguments` are those of `stream`, as the agent is to get them."""

    def __init__(self, run: Run, config: RunnableConfig, arguments: dict[str, Any], *, reports: bool) -> None:
        self.run, self._config, self._arguments, self._reports = run, config, arguments, reports
        self._run_id = config.get("run_id") or uuid4()
        mode = arguments.get("stream_mode") or ("values" if internals.is_nested(config) else run.graph.stream_mode)
        self.relay = Relay(
            mode, subgraphs=arguments.get("subgraphs", False), version=arguments.get("version", "v1"), hide=run.hide
        )
        self._agent_config: RunnableConfig | None = None
        self.handoff: ParentCommand | None = None

    def for_wrapper(self) -> dict[str, Any]:
        """The wrapper's own steps keep no checkpoints, and are no part of an enclosing graph's."""
        config: Any = {
            key: value for key, value in self._config.items() if key in ("callbacks", "tags", "metadata", "run_name")
        }
        thread_id = self._config.get("configurable", {}).get("thread_id")
        configurable = {**internals.DETACHED, "thread_id": thread_id, WRAPPER_KEY: self}
        input = self.run.input
        return {
            "input": {"resume": getattr(input, "resume", None)}
            if input is None or isinstance(input, Command)
            else input,
            "config": {**config, "run_id": self._run_id, "recursion_limit": 10, "configurable": configurable},
            "stream_mode": "updates",
        }

    def start_agent(self, node_config: RunnableConfig) -> None:
        manager = node_config["callbacks"]
        assert isinstance(manager, BaseCallbackManager)
        handlers = manager.inheritable_handlers
        config: Any = {key: value for key, value in self._config.items() if key != "run_id"}
        self._agent_config = config | {
            "callbacks": type(manager)(list(handlers), list(handlers), parent_run_id=self._run_id),
            "run_name": "agent",
            "configurable": {**self._config.get("configurable", {}), **self.run.configurable},
        }

    def for_agent(self) -> dict[str, Any] | None:
        """The arguments of the agent's stream, once only, after the `agent` step has run."""
        config, self._agent_config = self._agent_config, None
        if config is None:
            return None
        return {**self._arguments, "input": self.run.input, "config": config, "stream_mode": self.relay.modes}

    @contextmanager
    def until_handoff(self) -> Iterator[None]:
        """A hand-off to an enclosing graph ends the turn. It is raised again once the turn is stored."""
        try:
            yield
        except ParentCommand as handoff:
            self.handoff = handoff

    def finish(self) -> Any:
        if not self.relay.interrupted or self.run.has_nothing_left():
            self.run.store(self.relay.last_values)
        return self.relay.conclude(self.run.report if self._reports else None)


def _call(config: RunnableConfig | None) -> Call:
    call: Call = (config or {})["configurable"][WRAPPER_KEY]
    return call


class RecallStep(MemoryRecall):
    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> None:
        run = _call(config).run
        run.recall(lambda at: run.reader.get_state(at))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> None:
        run, loop = _call(config).run, asyncio.get_running_loop()

        def get_state(at: RunnableConfig) -> StateSnapshot:
            return asyncio.run_coroutine_threadsafe(run.reader.aget_state(at), loop).result()

        await in_thread(run.recall, get_state)


def agent_step(state: Any, config: RunnableConfig) -> None:
    _call(config).start_agent(config)


class StoreStep(MemoryStore):
    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _call(config).finish()
