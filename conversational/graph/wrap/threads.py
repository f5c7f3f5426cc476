"""Find a user's or a session's threads in a checkpointer."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from langgraph.checkpoint.base import CheckpointTuple

from conversational.graph.start import Marker
from conversational.graph.wrap.checkpoint import MARKER_KEY


@dataclass
class ThreadFinder:
    """Give `visit` every checkpoint. `sessions` are those that the memory knows to be covered."""

    session_id: str | None
    user_id: str | None
    sessions: Collection[str]
    _marked: dict[str, bool] = field(default_factory=dict)
    _unmarked: set[str] = field(default_factory=set)

    def visit(self, checkpoint: CheckpointTuple) -> None:
        thread_id, text = checkpoint.config["configurable"]["thread_id"], dict(checkpoint.metadata).get(MARKER_KEY)
        if not isinstance(text, str):
            self._unmarked.add(thread_id)
            return
        ids = Marker.loads(text).ids
        is_named = self.session_id in (None, ids.session_id) and self.user_id in (None, ids.user_id)
        is_covered = is_named or (ids.user_id is None and ids.session_id in self.sessions)
        self._marked[thread_id] = self._marked.get(thread_id, False) or is_covered

    def threads(self) -> list[str]:
        """A thread that no wrapped turn has marked is taken for the session of the same id."""
        unmarked = [thread for thread in self._unmarked if thread not in self._marked and str(thread) in self.sessions]
        return [thread for thread, is_covered in self._marked.items() if is_covered] + unmarked
