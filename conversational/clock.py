"""Which day it is, and which day a message was said on."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from conversational.errors import InvalidInputError
from conversational.inputs import suggestion

# A pause this long ends a sitting.
SITTING_GAP_SECONDS = 3 * 3600


def as_zone(name: object) -> ZoneInfo:
    if not isinstance(name, str):
        raise InvalidInputError("timezone must be an IANA name, such as 'Europe/Lisbon', or None.")
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        known = {zone.lower(): zone for zone in available_timezones()}
    if name.strip().lower() in known:
        return ZoneInfo(known[name.strip().lower()])
    hint = suggestion(name[:64], known)
    raise InvalidInputError(
        f"That is no timezone. {hint if hint.endswith('?') else 'Pass an IANA name, such as Europe/Lisbon.'}"
    )


def at_offset(timestamp: float, seconds: int) -> datetime:
    return datetime.fromtimestamp(timestamp, timezone(timedelta(seconds=seconds)) if seconds else UTC)


@dataclass(frozen=True)
class Clock:
    """Reads times in `zone`. With none, a message keeps its own offset from UTC, and the present has `offset`."""

    zone: tzinfo | None = None
    offset: int = 0
    present: float = field(default_factory=time.time)

    def now(self) -> datetime:
        return self.local(self.present, self.offset)

    def local(self, timestamp: float, offset: int) -> datetime:
        return datetime.fromtimestamp(timestamp, self.zone) if self.zone else at_offset(timestamp, offset)

    def local_times(self, timestamps: Any, offsets: Any) -> Any:
        """Arrays of messages' times and offsets, as numbers that compare with those of `comparable`."""
        return timestamps if self.zone else timestamps + offsets

    def comparable(self, wall_time: datetime) -> float:
        """A date and an hour as a person names them, whatever zone they carry."""
        return wall_time.replace(tzinfo=self.zone or UTC).timestamp()
