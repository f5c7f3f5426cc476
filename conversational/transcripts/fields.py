"""What the readers of transcripts share: keys in any case, roles, blocks of text, and times as people write them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from conversational.errors import InvalidInputError
from conversational.inputs import as_timestamp, offset_of

# A JSON object, with its keys in lower case.
Fields = dict[str, Any]
# Called with what is being left out, and why.
Warn = Callable[[str], None]

ROLES = {"human": "user", "ai": "assistant", "bot": "assistant", "model": "assistant", "gpt": "assistant"}
ROLES |= dict.fromkeys(("chatgpt", "bard", "bing", "claude"), "assistant")

_TIME_KEYS = ("at", "timestamp", "created_at", "createdat", "create_time", "created", "time", "date")
_MILLISECONDS_FROM = 1e11
_LONGEST_TIME = 80


class AmbiguousDateError(InvalidInputError):
    """Its day and its month could be either way round."""


def lowered(value: Any) -> Fields:
    return {str(key).strip().lower(): item for key, item in value.items()}


def objects_in(value: Any) -> list[Fields]:
    """Those of a list, or none."""
    return [lowered(item) for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def kind_of(fields: Fields) -> str:
    return str(fields.get("type")).strip().lower()


def text_in(content: Any) -> str:
    """A string, or the text blocks of a list."""
    if isinstance(content, str):
        return content
    texts = [block.get("text") or "" for block in objects_in(content) if kind_of(block) == "text"]
    return "\n".join(filter(str.strip, (lowered(text)["value"] if isinstance(text, dict) else text for text in texts)))


def made_up_id(prefix: str, opening: object) -> str:
    return f"{prefix}-{hashlib.sha256(ascii(opening).encode()).hexdigest()[:16]}"


def take_time(fields: Fields) -> tuple[float, int] | None:
    """Remove the object's time, and return it with its offset from UTC."""
    key = next((key for key in _TIME_KEYS if fields.get(key) not in (None, "")), None)
    if key is None:
        fields.pop("at", None)
        return None
    value = fields.pop(key)
    if isinstance(value, str) and len(value) > 8 and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    if isinstance(value, int | float) and _MILLISECONDS_FROM < value < 1e15:
        value /= 1000
    with suppress(InvalidInputError):
        return as_timestamp(value, repr(key)), offset_of(value)
    value = _spelt_otherwise(value, key) if isinstance(value, str) and len(value) <= _LONGEST_TIME else None
    return as_timestamp(value, repr(key)), offset_of(value)


def _spelt_otherwise(text: str, key: str) -> object:
    """As in "2024/05/03" or "3 May 2024, 10:00"."""
    import dateparser

    orders = ["YMD"] if text.strip()[:4].isdecimal() else ["DMY", "MDY"]
    settings = [{"DATE_ORDER": order, "STRICT_PARSING": True, "PARSERS": ["absolute-time"]} for order in orders]
    times = set()
    with suppress(ValueError, OverflowError):
        times = {dateparser.parse(text, languages=["en"], settings=each) for each in settings} - {None}
    if len(times) > 1:
        raise AmbiguousDateError(f"{key!r} could have its day or its month first. Use ISO 8601, as in 2024-05-24.")
    return next(iter(times), None)
