"""What one `recall` or `search` asks of the engine. This needs no NumPy."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import tzinfo

from conversational.errors import InvalidInputError
from conversational.memory.browsing import Bounds
from conversational.recall.branches import Branch
from conversational.recall.window import Supplied, Window


@dataclass(frozen=True)
class Request:
    """A query, and how much is wanted for it."""

    text: str
    limit: int
    min_similarity: float
    profile_tokens: int = 0
    zone: tzinfo | None = None
    now: float = field(default_factory=time.time)
    # Whether the start of the session has been trimmed from the model's view.
    wants_summary: bool = False
    # Whether `remember_tools` is set.
    wants_actions: bool = False


def as_query(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"query must be a string, not {type(text).__name__}.")
    return text


@dataclass(frozen=True)
class Limits:
    """What may not come back: what the filters leave out, and what the agent has anyway."""

    bounds: Bounds = field(default_factory=Bounds)
    window: Window = field(default_factory=Window)
    supplied: Supplied = field(default_factory=Supplied)
    # The running turn's place in its thread; and if it is resumed, the latest `seq` that there was when it began.
    branch: Branch | None = None
    last_seq: int | None = None
    # Whether the scope is one that the turn's user shares with others.
    is_shared: bool = False
