"""What a call does about its own thread once `chat.forget` has deleted that."""

from __future__ import annotations

import logging
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from conversational.errors import with_frames
from conversational.graph.turn import RunningTurn
from conversational.graph.wrap.checkpoint import Checkpoint
from conversational.graph.wrap.fence import Fence, FencedCheckpointer
from conversational.graph.wrap.saver import Saver

logger = logging.getLogger("conversational")


class OwnThread:
    """A thread in the wrapped graph's own checkpointer. A server's or an enclosing graph's cannot be deleted."""

    def __init__(self, saver: Saver, thread_id: str) -> None:
        self._saver, self._id = saver, thread_id
        self._fence: Fence | None = None
        self._has_failed = False

    @property
    def has_stopped_saving(self) -> bool:
        return self._fence is not None and self._fence.is_closed

    def fenced(self, checkpointer: BaseCheckpointSaver[Any], turn: RunningTurn) -> BaseCheckpointSaver[Any]:
        """Not if the ledger is failing. And a marked thread that could not be deleted goes on, with its text hidden."""
        if self._has_failed or turn.guard.errors or not turn.memory._ledger:
            return checkpointer
        self._fence = Fence(self._id, turn.guard.look_for_deletion)
        return FencedCheckpointer(checkpointer, self._fence)

    def delete(self) -> bool:
        try:
            self._saver.delete_thread(self._id)
        except Exception as error:  # A checkpointer can raise anything. The next turn tries again.
            logger.warning("A forgotten thread could not be deleted. Call forget again. %s", with_frames(error))
            self._has_failed = True
        return not self._has_failed

    def delete_if_forgotten(self, turn: RunningTurn) -> None:
        """Another conversation that has begun under its id is spared, unless this turn may have written into that."""
        if not turn.guard.look_for_deletion():
            return
        if not self._fence or self._fence.may_have_slipped or not self._is_taken(turn):
            self.delete()

    def _is_taken(self, turn: RunningTurn) -> bool:
        try:
            latest = Checkpoint.read(self._saver.get_state, {"configurable": {"thread_id": self._id}}).marker
        except Exception:  # A checkpointer can raise anything. The erasure comes first.
            return False
        return bool(latest and turn.opening.branch and latest.branch.root != turn.opening.branch.root)
