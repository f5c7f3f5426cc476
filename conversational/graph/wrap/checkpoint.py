"""Read the checkpoint that a call starts from."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot

from conversational.graph.start import Marker

# Keys of a checkpoint's metadata: the turn's marker, and its call's `memory_options`, which hold for a resume too.
MARKER_KEY, OPTIONS_KEY = "conversational_turn", "conversational_options"

GetState = Callable[[RunnableConfig], StateSnapshot]


@dataclass
class Checkpoint:
    """A thread's state, and what is known of its last turn. Without a checkpointer it is empty."""

    channels: Mapping[str, Any] = field(default_factory=dict)
    marker: Marker | None = None
    options: Any = None
    finished: bool = True
    # Whether `update_state` has been called since.
    edited: bool = False
    # The turn's earlier checkpoints, read as they are needed.
    ancestors: Iterator[StateSnapshot] = field(default_factory=lambda: iter(()))

    @classmethod
    def read(cls, get_state: GetState, config: RunnableConfig) -> Checkpoint:
        snapshot = get_state(config)
        if snapshot.metadata is None:
            return cls()
        if snapshot.tasks:
            # Asked for by its id, a checkpoint comes without the pending writes that new input would discard.
            snapshot = get_state(_at(config, snapshot.config))
        found = cls(snapshot.values, ancestors=_lineage(get_state, config, snapshot))
        for ancestor in found.ancestors:
            metadata: Mapping[str, Any] = ancestor.metadata or {}
            found.edited = found.edited or metadata.get("source") == "update"
            if MARKER_KEY in metadata or metadata.get("source") not in ("update", "fork"):
                found.marker = Marker.loads(metadata[MARKER_KEY]) if MARKER_KEY in metadata else None
                found.options = json.loads(metadata.get(OPTIONS_KEY, "null"))
                found.finished = not ancestor.tasks
                break
        return found


def _at(config: RunnableConfig, checkpoint: RunnableConfig) -> RunnableConfig:
    return {"configurable": {**config["configurable"], "checkpoint_id": checkpoint["configurable"]["checkpoint_id"]}}


def _lineage(get_state: GetState, config: RunnableConfig, snapshot: StateSnapshot) -> Iterator[StateSnapshot]:
    """The checkpoint and its ancestors, back to the input of its turn."""
    yield snapshot
    while snapshot.parent_config and (snapshot.metadata or {}).get("source") != "input":
        snapshot = get_state(_at(config, snapshot.parent_config))
        yield snapshot
