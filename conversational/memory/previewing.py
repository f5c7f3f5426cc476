"""What a turn would get, with nothing written."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from conversational.memory.memory import Id, Memory
from conversational.memory.receipts import RECALL, RecallRequest
from conversational.options import Options
from conversational.records import Recall


def preview(memory: Memory, query: str, options: Options, session_id: Id, user_id: Id | None, **more: Any) -> Recall:
    """It goes through `recall`, as a turn does, but claims no session."""
    if not options.enabled:
        return Recall()
    more |= {"placement": "inline"} if options.placement == "inline" else {}
    more |= {"fail_on_recall_error": True} if options.fail_on_recall_error else {}
    with RECALL.asking(RecallRequest(claims=False)):
        recall = memory.recall(query, session_id=session_id, user_id=user_id, **options.for_recall(), **more)
    return replace(recall, _placement=options.placement)
