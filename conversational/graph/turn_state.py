"""What the two halves of a turn share: `turn.py` recalls, and `turn_storing.py` stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage

from conversational.graph.guard import ThreadGuard
from conversational.graph.ids import Ids
from conversational.graph.injection import without_preface
from conversational.graph.start import Start, Thread
from conversational.graph.turn_messages import TurnMessages
from conversational.memory.memory import Memory
from conversational.memory.receipts import RecallReceipt
from conversational.options import Options
from conversational.recall.branches import Branch


def blank_report() -> dict[str, Any]:
    return {"turn_id": None, "stored": False, "history": [], "relevant": [], "tokens": 0, "errors": []}


@dataclass(frozen=True)
class Opening:
    """What storing a turn needs of its start. The nodes hand it from the first to the second."""

    turn_id: str
    branch: Branch | None = None
    # One for each call that the memory's `recall` made of the built-in one. The first is the turn's own session's.
    receipts: Sequence[RecallReceipt] = ()


@dataclass(eq=False)
class TurnState:
    """Who is calling, what the agent's messages are, and what has been learned since the turn began."""

    memory: Memory
    ids: Ids
    options: Options
    start: Start
    thread: Thread
    messages: TurnMessages
    opening: Opening
    guard: ThreadGuard
    # The turn of a wrap that encloses this one.
    outer: TurnState | None
    report: dict[str, Any] = field(default_factory=blank_report)

    @property
    def keeps_actions(self) -> bool:
        return bool(self.options.remember_tools) and self.options.enabled and self.options.store

    def own_words(self, message: BaseMessage) -> BaseMessage:
        """An enclosing wrapper may have put its memories in front of the question."""
        return without_preface(message) if self.outer else message

    def report_errors(self, errors: Sequence[str]) -> None:
        self.report["errors"] = self.report["errors"] + [item for item in errors if item not in self.report["errors"]]
