"""Check and normalise what callers pass in, once, at the edge."""

from __future__ import annotations

import difflib
import numbers
import os
import re
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Any
from uuid import UUID

from conversational.errors import InvalidInputError, SessionIdRequiredError

MAX_ID_CHARS = 512
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Unset:
    def __repr__(self) -> str:
        return "<not given>"


# Tells "no filter" from an explicit None, which is usually a variable that was never filled in.
UNSET: Any = _Unset()


def storable(text: str) -> str:
    """Replace NUL and lone surrogates, which databases and tokenizers reject."""
    return text if text.isascii() and "\0" not in text else _UNSTORABLE.sub("\ufffd", text)


def as_id(value: object, name: str) -> str:
    if isinstance(value, UUID | numbers.Integral) and not isinstance(value, bool):
        value = str(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        error = SessionIdRequiredError if name == "session_id" else InvalidInputError
        raise error(f"{name} is empty or None. Pass a string, an integer or a UUID.")
    if not isinstance(value, str):
        raise InvalidInputError(f"{name} must be a string, an integer or a UUID, not {type(value).__name__}.")
    if len(value) > MAX_ID_CHARS:
        raise InvalidInputError(f"{name} has {len(value):,} characters. Shorten it to {MAX_ID_CHARS}, or hash it.")
    if _UNSTORABLE.search(value):
        raise InvalidInputError(f"{name} holds a NUL or a lone surrogate. Remove it.")
    return value


def optional_id(value: object, name: str) -> str | None:
    return None if value is None else as_id(value, name)


def filter_id(value: object, name: str) -> str | None:
    """An id that narrows a call. Leaving it out widens the call; None does not."""
    return None if value is UNSET else as_id(value, name)


def as_count(value: object, name: str, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidInputError(f"{name} must be a whole number, {least} or more, not {_shown(value)}.")
    return int(value)


def as_fraction(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InvalidInputError(f"{name} must be a number from 0 to 1, not {_shown(value)}.")
    return float(value)


def as_timestamp(value: object, name: str) -> float:
    """Epoch seconds of a datetime, a date, an ISO 8601 string or a number. No time zone means UTC."""
    try:
        if isinstance(value, str):
            value = datetime.fromisoformat(value.strip())
        if isinstance(value, date) and not isinstance(value, datetime):
            value = datetime(value.year, value.month, value.day, tzinfo=UTC)
        if isinstance(value, datetime):
            value = (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LATEST:
            return round(float(value), 6)
    except (ValueError, OverflowError):
        pass
    raise InvalidInputError(
        f"{name} must be a time from 1970 on: a datetime, an ISO 8601 string such as '2024-05-24', or epoch seconds."
    )


def offset_of(time: object) -> int:
    """The offset from UTC, in seconds, of a time that `as_timestamp` has accepted."""
    if isinstance(time, str):
        time = datetime.fromisoformat(time.strip())
    offset = time.utcoffset() if isinstance(time, datetime) else None
    return round(offset.total_seconds()) if offset else 0


def offline() -> bool:
    """Whether the user has forbidden downloads."""
    return os.environ.get("CONVERSATIONAL_OFFLINE", "").lower() not in ("", "0", "false", "no")


def suggestion(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def _shown(value: object) -> str:
    return repr(value) if value is None or isinstance(value, int | float) else f"a {type(value).__name__}"
