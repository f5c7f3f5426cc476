"""Set, remove and read pins. The time at which one lapses is stored in front of its text, so any backend keeps it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from conversational.backends.store import Store
from conversational.clock import at_offset
from conversational.errors import InvalidInputError, StorageError
from conversational.inputs import as_timestamp, storable
from conversational.messages import MAX_TEXT_CHARS
from conversational.records import Pin

_A_YEAR_SECONDS = 365 * 86400
_UNTIL = re.compile("\x02until ([\\d.]+|inf)\x03")


def as_lapse(until: object) -> float | None:
    """The time that `until` gives. A small number would be taken for a second in 1970."""
    if isinstance(until, timedelta) or (isinstance(until, int | float) and until < _A_YEAR_SECONDS):
        raise InvalidInputError("until is a time, and not a duration. Pass datetime.now(UTC) + timedelta(days=7).")
    return None if until is None else as_timestamp(until, "until")


def stored_text(text: str, until: float | None) -> str:
    if until is None and not _UNTIL.match(text):
        return text
    return f"\x02until {math.inf if until is None else until:f}\x03{text}"


def in_force(stored: Iterable[Pin]) -> list[Pin]:
    """Pins as a backend gives them, less those that have lapsed."""
    pins = []
    for pin in stored:
        if not (found := _UNTIL.match(pin.text)):
            pins.append(pin)
        elif (until := float(found[1])) > time.time():
            pins.append(
                replace(pin, text=pin.text[found.end() :], until=at_offset(until, 0) if until < math.inf else None)
            )
    return pins


def erase_lapsed(log: Store, session_id: str | None, user_id: str | None) -> None:
    """Of a session, or else of a user."""
    scope = {"session_id": session_id, "user_id": None if session_id else user_id}
    with log.transaction(user_id or log.owner_of(session_id or ""), session_id):
        for pin in log.pins(**scope):
            if not in_force([pin]):
                log.set_pin(pin.key, None, **scope)


def as_text(text: object) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise InvalidInputError(
            f"A pin's text must be a string of 1 to {MAX_TEXT_CHARS:,} characters. Use unpin to remove one."
        )
    return storable(text)


def pin(log: Store, key: str, text: str, session_id: str | None, user_id: str | None, until: float | None) -> None:
    text = stored_text(text, until)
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
        existed = any(pin.key == key for pin in in_force(log.pins(**scope)))
        log.set_pin(key, None, **scope)
    log.scrub()
    return existed


def pins_for(log: Store, session_id: str | None, user_id: str | None, oldest: float = -math.inf) -> list[Pin]:
    """The user's pins, overridden by the session's, unless all its messages are from before `oldest`."""
    stored = log.pins(session_id=session_id, user_id=user_id)
    pins = sorted(in_force(stored), key=lambda pin: (pin.user_id is None, pin.key))
    if len(pins) < len(stored):
        with suppress(StorageError):  # They are hidden all the same.
            for scope in {(pin.session_id, pin.user_id) for pin in stored}:
                erase_lapsed(log, *scope)
    if session_id and oldest > 0 and any(pin.session_id for pin in pins):
        summary = log.summary(session_id)
        if summary and summary.messages and summary.updated_at.timestamp() < oldest:
            pins = [pin for pin in pins if not pin.session_id]
    return list({pin.key: pin for pin in pins}.values())
