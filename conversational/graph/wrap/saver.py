"""A checkpointer as sync code uses it, whether the caller is sync or async."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import StateSnapshot

from conversational.concurrency import call_either
from conversational.graph.wrap import langgraph_private as private
from conversational.graph.wrap.langgraph_private import Graph

T = TypeVar("T")

_THREADS_A_PAGE, _CHECKPOINTS_A_PAGE = 100, 20


class Saver:
    """With the `loop` of an async caller, it is for use from another thread, and prefers the async methods.

    `reader` is the graph whose `get_state` reads a thread.
    """

    def __init__(self, reader: Graph, loop: asyncio.AbstractEventLoop | None) -> None:
        self._reader, self._loop = reader, loop

    @property
    def is_present(self) -> bool:
        """Whether the graph has a checkpointer itself, and is not merely lent one for a call."""
        return isinstance(self._reader.checkpointer, BaseCheckpointSaver)

    def get_state(self, config: RunnableConfig) -> StateSnapshot:
        return self._call(self._reader, "get_state", config)  # type: ignore[no-any-return]

    def delete_thread(self, thread_id: str) -> None:
        checkpointer = self._reader.checkpointer

        async def between_other_turns() -> bool:
            """An `InMemorySaver` has no lock, and the loop's own readers, such as `alist`, iterate its live tables."""
            return private.delete_from_memory(checkpointer, thread_id)

        is_done = (
            self._wait(between_other_turns()) if self._loop else private.delete_from_memory(checkpointer, thread_id)
        )
        if is_done:
            return
        try:
            self._call(checkpointer, "delete_thread", thread_id)
        except Exception:  # A checkpointer can raise anything.
            private.delete_remains(checkpointer, thread_id)
            raise

    def has_checkpoint(self, thread_id: str, checkpoint_id: str) -> bool:
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}
        return self._call(self._reader.checkpointer, "get_tuple", config) is not None

    def checkpoints(self, thread_id: str | None) -> Iterator[CheckpointTuple]:
        """A thread's own, or else all, latest first. They are read in pages, and no lock is held in between."""
        config = None if thread_id is None else {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
        before, limit = None, 1
        while page := self._call(self._reader.checkpointer, "list", config, before=before, limit=limit):
            yield from page
            before, limit = page[-1].config, _CHECKPOINTS_A_PAGE

    def thread_ids(self) -> Iterator[str]:
        """LangGraph has no call for this. Its own checkpointers are asked directly, and any other is read through."""
        checkpointer, last = self._reader.checkpointer, ""
        while page := private.thread_ids(checkpointer, last, _THREADS_A_PAGE, self._wait):
            yield from page
            last = page[-1]
        if page is None:
            yield from dict.fromkeys(item.config["configurable"]["thread_id"] for item in self.checkpoints(None))

    def _call(self, target: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return call_either(target, method, self._loop, *args, **kwargs)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        # An async checkpointer knows its loop, so that sync code on another thread can use it.
        loop = self._loop or getattr(self._reader.checkpointer, "loop")  # noqa: B009
        return asyncio.run_coroutine_threadsafe(work, loop).result()
