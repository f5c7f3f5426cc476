"""Read and replace the lists of messages in a checkpoint, without the graph that wrote it.

Most channels save their value. A `TranscriptChannel` saves a pointer, and a `DeltaChannel` its writes and, now and
then, a snapshot.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import END, START
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite

from conversational.concurrency import call_either
from conversational.graph.injection import peek

# A channel's name; and a key, if the channel holds a dict, as what an `@entrypoint` saves may be.
Place = tuple[str, ...]

# The task id under which a checkpointer keeps the writes that are made before a run's first step.
_NO_TASK = str(UUID(int=0))


def message_lists(
    saved: CheckpointTuple, saver: BaseCheckpointSaver[Any], loop: asyncio.AbstractEventLoop | None
) -> dict[Place, list[Any]]:
    """With a `loop`, call this from another thread."""

    def read(value: Any) -> Any:
        if hasattr(value, "transcript_id") and hasattr(value, "head"):
            transcript = call_either(saver, "get_transcript", loop, config=saved.config, ref=value)
            return [entry.value for entry in transcript.entries]
        return value.value if getattr(value, "_fields", None) == ("value",) else value

    stored = saved.checkpoint["channel_values"]
    values = {key: read(value) for key, value in stored.items() if key not in (START, END)}
    deltas = saved.metadata.get("counters_since_delta_snapshot") or ()
    if missing := [key for key in deltas if key not in stored and key in saved.checkpoint["channel_versions"]]:
        histories = call_either(saver, "get_delta_channel_history", loop, config=saved.config, channels=missing)
        for key, history in histories.items():
            values[key] = _merged(read(history.get("seed", [])), (write for _, _, write in history["writes"]))
    for task, key, write in saved.pending_writes or ():
        if task == _NO_TASK and key in values and not _is_saved_whole(saved, key):
            values[key] = _merged(values[key], [write])
    places: dict[Place, Any] = {(key,): value for key, value in values.items()}
    for key, value in stored.items():
        if isinstance(value, dict) and key in values:
            places |= {(key, field): item for field, item in value.items()}
    return {place: value for place, value in places.items() if _is_messages(value)}


def with_lists(saved: CheckpointTuple, lists: Mapping[Place, list[Any]], version: Any) -> CheckpointTuple:
    """A copy. A value that is saved whole gets the new `version`. Any other is overwritten when the run begins."""
    checkpoint, writes = saved.checkpoint.copy(), saved.pending_writes or []
    values, versions = dict(checkpoint["channel_values"]), dict(checkpoint["channel_versions"])
    for (key, *field), items in lists.items():
        if field:
            values[key], versions[key] = {**values[key], field[0]: items}, version
        elif _is_saved_whole(saved, key):
            values[key], versions[key] = items, version
        else:
            writes = [*(write for write in writes if write[:2] != (_NO_TASK, key)), (_NO_TASK, key, Overwrite(items))]
    checkpoint["channel_values"], checkpoint["channel_versions"] = values, versions
    return saved._replace(checkpoint=checkpoint, pending_writes=writes)


def with_pending_messages(saved: CheckpointTuple, change: Callable[[list[Any]], list[Any]]) -> CheckpointTuple:
    """A copy, with the messages changed that the finished tasks of a paused step have written. None may be removed."""
    writes = []
    for task, key, value in saved.pending_writes or ():
        if isinstance(value, BaseMessage):
            writes.append((task, key, change([value])[0]))
        else:
            writes.append((task, key, change(value) if _is_messages(value) else value))
    return saved._replace(pending_writes=writes)


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(peek, value))


def _is_saved_whole(saved: CheckpointTuple, key: str) -> bool:
    return isinstance(saved.checkpoint["channel_values"].get(key), list)


def _merged(messages: Any, writes: Iterable[Any]) -> Any:
    """The channel's own reducer is not at hand, so messages merge as `add_messages` has them. None for other data."""
    for write in writes:
        if isinstance(write, Overwrite):
            messages = write.value
            continue
        items = write if isinstance(write, list) else [write]
        if not isinstance(messages, list) or not all(map(peek, [*messages[:1], *items])):
            return None
        known = {getattr(message, "id", None) for message in messages} | {REMOVE_ALL_MESSAGES}
        items = [item for item in items if not isinstance(item, RemoveMessage) or item.id in known]
        messages = add_messages(messages, items)
    return messages
