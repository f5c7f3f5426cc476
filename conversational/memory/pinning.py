"""Set, remove and read pins."""

from __future__ import annotations

from conversational.backends.store import Store
from conversational.errors import InvalidInputError
from conversational.inputs import storable
from conversational.messages import MAX_TEXT_CHARS
from conversational.records import Pin


def as_text(text: object) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise InvalidInputError(
            f"A pin's text must be a string of 1 to {MAX_TEXT_CHARS:,} characters. Use unpin to remove one."
        )
    return storable(text)


def pin(log: Store, key: str, text: str, session_id: str | None, user_id: str | None) -> None:
    if session_id is None:
        with log.transaction(user_id, None):
            log.set_pin(key, text, user_id=user_id)
        return
    owner = user_id or log.owner_of(session_id)
    with log.transaction(owner, session_id):
        log.append(session_id, owner, [])
        log.set_pin(key, text, session_id=session_id)
        # On a backend with no transactions, another process may have forgotten the session in between.
        if not log.sessions(session_id=session_id, user_id=owner):
            log.set_pin(key, None, session_id=session_id)


def unpin(log: Store, key: str, session_id: str | None, user_id: str | None) -> bool:
    scope = {"session_id": session_id, "user_id": None if session_id else user_id}
    with log.transaction(user_id or log.owner_of(session_id or ""), session_id):
        existed = any(pin.key == key for pin in log.pins(**scope))
        log.set_pin(key, None, **scope)
    log.scrub()
    return existed


def pins_for(log: Store, session_id: str | None, user_id: str | None) -> list[Pin]:
    """The user's pins, overridden by the session's."""
    pins = sorted(log.pins(session_id=session_id, user_id=user_id), key=lambda pin: (pin.user_id is None, pin.key))
    return list({pin.key: pin for pin in pins}.values())
