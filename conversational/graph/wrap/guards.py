"""Apply an agent's `PIIMiddleware` to recalled text, which enters past it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import HumanMessage


def redactor(middleware: Sequence[object]) -> Callable[[str], str] | None:
    """A rule that would block the input redacts here: the user's clean message must not fail over an old one."""
    if not middleware:
        return None
    from langchain.agents.middleware import PIIMiddleware

    rules: list[Any] = []
    for guard in middleware:
        if isinstance(guard, PIIMiddleware) and guard.apply_to_input:
            blocks = guard.strategy == "block"
            rules.append(PIIMiddleware(guard.pii_type, strategy="redact", detector=guard.detector) if blocks else guard)

    def redact(text: str) -> str:
        for rule in rules:
            if update := rule.before_model({"messages": [HumanMessage(text)]}, None):
                text = update["messages"][-1].content if "messages" in update else text
        return text

    return redact if rules else None
