"""Keep a running turn from writing again a thread that `chat.forget` has deleted, in this process or another."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from conversational.concurrency import in_spare_thread
from conversational.graph.forwarding_checkpointer import ForwardingCheckpointer
from conversational.graph.start import thread_id_of

# Writes come in bursts. For this long, the look that follows one serves as the look before the next.
_FRESH_SECONDS = 0.002
# A memory that is slow or down must not hold up every write. After so long in all, the turn looks only when it ends.
_LOOKING_SECONDS = 1.0


class Fence:
    """One turn's knowledge of its thread's deletion. `look` asks the ledger, and returns None if that fails.

    `chat.forget` marks a thread before it deletes it. So a write after which there is still no mark will go with the
    thread. Any other may have slipped in afterwards, and is for the turn itself to delete.
    """

    def __init__(self, thread_id: str, look: Callable[[], bool | None]) -> None:
        self._thread_id, self._look = thread_id, look
        self._looked_at = time.monotonic()
        self._seconds_left = _LOOKING_SECONDS
        # Writes that have begun, and those that have ended, and that no look has vouched for since.
        self._begun: set[object] = set()
        self._ended: set[object] = set()
        self.is_closed = False

    @property
    def may_have_slipped(self) -> bool:
        return bool(self._begun)

    def guards(self, config: RunnableConfig) -> bool:
        return thread_id_of(config.get("configurable", {})) == self._thread_id

    def is_open(self) -> bool:
        if time.monotonic() - self._looked_at > _FRESH_SECONDS:
            self._look_again()
        return not self.is_closed

    def begin_write(self) -> object | None:
        """What to pass to `end_write`, or None if the write is not to be made."""
        if not self.is_open():
            return None
        self._begun.add(write := object())
        return write

    def end_write(self, write: object) -> None:
        self._ended.add(write)
        self._look_again()

    def _look_again(self) -> None:
        if self.is_closed or self._seconds_left <= 0:
            return
        began, ended = time.monotonic(), self._ended.copy()
        is_marked = self._look()
        if is_marked:
            self.is_closed = True
        elif is_marked is not None:
            self._begun.difference_update(ended)
            self._ended.difference_update(ended)
        self._looked_at = began
        self._seconds_left -= time.monotonic() - began


class FencedCheckpointer(ForwardingCheckpointer):
    """Once the fence has closed, the thread is empty to the turn: its id may be another conversation's by now.

    A write that fails because the thread has gone, as an append to a transcript does, counts as one that was not made.
    """

    def __init__(self, saver: BaseCheckpointSaver[Any], fence: Fence) -> None:
        super().__init__(saver)
        self._fence = fence

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self._saver.get_tuple(config)
        if saved and self._fence.guards(config) and not self._fence.is_open():
            return None
        return saved

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self._saver.aget_tuple(config)
        if saved and self._fence.guards(config) and not await in_spare_thread(self._fence.is_open):
            return None
        return saved

    @property
    def put(self) -> Any:
        return _fenced(self._saver.put, self._fence)

    @property
    def put_writes(self) -> Any:
        return _fenced(self._saver.put_writes, self._fence)

    @property
    def aput(self) -> Any:
        return _fenced_async(self._saver.aput, self._fence)

    @property
    def aput_writes(self) -> Any:
        return _fenced_async(self._saver.aput_writes, self._fence)


def _fenced(method: Callable[..., Any], fence: Fence) -> Callable[..., Any]:
    """With the method's own signature, since LangGraph passes `task_path` only to one that takes it."""

    @functools.wraps(method)
    def fenced(config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        if not fence.guards(config):
            return method(config, *args, **kwargs)
        if (write := fence.begin_write()) is None:
            return config
        try:
            result = method(config, *args, **kwargs)
        except Exception:  # A checkpointer can raise anything.
            fence.end_write(write)
            if fence.is_closed:
                return config
            raise
        fence.end_write(write)
        return result

    return fenced


def _fenced_async(method: Callable[..., Any], fence: Fence) -> Callable[..., Any]:
    @functools.wraps(method)
    async def fenced(config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        if not fence.guards(config):
            return await method(config, *args, **kwargs)
        if (write := await in_spare_thread(fence.begin_write)) is None:
            return config
        try:
            result = await method(config, *args, **kwargs)
        except Exception:  # A checkpointer can raise anything.
            await in_spare_thread(fence.end_write, write)
            if fence.is_closed:
                return config
            raise
        await in_spare_thread(fence.end_write, write)
        return result

    return fenced
