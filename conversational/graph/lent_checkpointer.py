"""The checkpointer that graphs inside an agent inherit. It revises their threads as they load them.

A node's function or a tool may call any graph, so the checkpointer is the one thing that all of them pass through.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple

from conversational.concurrency import in_spare_thread
from conversational.graph.forwarding_checkpointer import ForwardingCheckpointer
from conversational.graph.inner_threads import InnerThreads


class LentCheckpointer(ForwardingCheckpointer):
    """Stands for `saver` during one call. `threads` says which checkpoints to revise, and how."""

    def __init__(self, saver: BaseCheckpointSaver[Any], threads: InnerThreads) -> None:
        super().__init__(saver)
        self._threads = threads

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self._saver.get_tuple(config)
        return saved and self._revised(saved, config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self._saver.aget_tuple(config)
        return saved and await self._arevised(saved, config)

    def list(self, config: RunnableConfig | None, **arguments: Any) -> Iterator[CheckpointTuple]:
        """A replay finds its checkpoint so. A listing may hold the checkpointer's lock, so it is read to its end."""
        for saved in [*self._saver.list(config, **arguments)]:
            yield self._revised(saved, config or {})

    async def alist(self, config: RunnableConfig | None, **arguments: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in [item async for item in self._saver.alist(config, **arguments)]:
            yield await self._arevised(saved, config or {})

    def _revised(self, saved: CheckpointTuple, config: RunnableConfig) -> CheckpointTuple:
        return self._threads.loaded(saved, config, self._saver, None) if self._threads.concerns(saved) else saved

    async def _arevised(self, saved: CheckpointTuple, config: RunnableConfig) -> CheckpointTuple:
        if not self._threads.concerns(saved):
            return saved
        return await in_spare_thread(self._threads.loaded, saved, config, self._saver, asyncio.get_running_loop())

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any) -> RunnableConfig:
        return self._saver.put(config, checkpoint, *self._threads.saving(config, checkpoint, metadata, new_versions))

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        metadata, new_versions = self._threads.saving(config, checkpoint, metadata, new_versions)
        return await self._saver.aput(config, checkpoint, metadata, new_versions)


def lent(configurable: Mapping[str, Any], threads: InnerThreads) -> dict[str, Any]:
    """The entry by which a config passes a checkpointer on, if it has one, with a `LentCheckpointer` instead."""
    return {
        key: LentCheckpointer(value, threads)
        for key, value in configurable.items()
        if key.startswith("__") and isinstance(value, BaseCheckpointSaver)
    }
