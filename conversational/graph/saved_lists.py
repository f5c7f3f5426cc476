"""Read and replace the lists of messages in a checkpoint, without the graph that wrote it.

Most channels save their value. A `TranscriptChannel` saves a pointer, and a `DeltaChannel` its writes and, now and
then, a snapshot.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import END, START
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite, Send

from conversational.concurrency import call_either
from conversational.graph.injection import peek
from conversational.graph.state import fields_of, with_fields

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
            values[key] = _merged(read(history.get("seed", [])), [write for _, _, write in history["writes"]])
    for task, key, write in saved.pending_writes or ():
        if task == _NO_TASK and isinstance(values.get(key), list) and not _is_saved_whole(saved, key):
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


def with_waiting_lists(saved: CheckpointTuple, change: Callable[[list[Any]], list[Any]]) -> CheckpointTuple:
    """A copy, with the messages changed that a paused step's tasks were sent, or that its finished ones wrote."""

    def changed(value: Any) -> Any:
        if isinstance(value, BaseMessage):
            return next(iter(change([value])), [])
        if _is_messages(value):
            return change(value)
        if isinstance(value, Send):
            sent = copy.copy(value)
            sent.arg = changed(value.arg)
            return sent
        return with_fields(value, {key: change(item) for key, item in fields_of(value).items() if _is_messages(item)})

    checkpoint = saved.checkpoint.copy()
    checkpoint["channel_values"] = {
        key: list(map(changed, value)) if isinstance(value, list) and value and isinstance(value[0], Send) else value
        for key, value in checkpoint["channel_values"].items()
    }
    writes = [(task, key, changed(value)) for task, key, value in saved.pending_writes or ()]
    return saved._replace(checkpoint=checkpoint, pending_writes=writes)


def read_saved(item: Any) -> BaseMessage | None:
    """An item of a list of messages. One that was given as a string stays so, and a pair is loaded as a list."""
    if isinstance(item, str):
        return peek(("user", item))
    return peek(tuple(item) if isinstance(item, list) else item)


def _is_messages(value: Any) -> bool:
    """A list that has a message object, or else one whose items are all dicts or pairs with a role."""
    if not isinstance(value, list) or not value:
        return False
    if any(isinstance(item, BaseMessage) for item in value):
        return True
    return all(not isinstance(item, str) and read_saved(item) for item in value)


def _is_saved_whole(saved: CheckpointTuple, key: str) -> bool:
    return isinstance(saved.checkpoint["channel_values"].get(key), list)


def _merged(seed: Any, writes: Sequence[Any]) -> list[Any] | None:
    """The channel's own reducer is not at hand, so messages merge as `add_messages` has them. None for other data."""
    given = [write.value if isinstance(write, Overwrite) else write for write in (seed, *writes)]
    lists = [value if isinstance(value, list) else [value] for value in given]
    if not _is_messages([item for items in lists for item in items]):
        return None
    messages: Any = []
    for write, items in zip((seed, *writes), lists, strict=True):
        messages = [] if isinstance(write, Overwrite) else messages
        known = {message.id for message in messages} | {REMOVE_ALL_MESSAGES}
        new: Any = [item for item in map(read_saved, items) if item and (item.type != "remove" or item.id in known)]
        messages = add_messages(messages, new)
    return list(messages)
