"""What a scope is named by."""

from __future__ import annotations

from typing import NamedTuple


class ScopeKey(NamedTuple):
    """One session, or all of one user's. Exactly one of the two is set."""

    session_id: str | None
    user_id: str | None

    @classmethod
    def widest(cls, session_id: str | None, user_id: str | None) -> ScopeKey:
        return cls(None, user_id) if user_id else cls(session_id, None)
