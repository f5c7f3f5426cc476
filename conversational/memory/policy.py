"""What a memory keeps: how much, for how long, and with what masked."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from conversational.errors import InvalidInputError
from conversational.inputs import as_count
from conversational.records import Record
from conversational.redaction import Redactor


@dataclass(frozen=True)
class Policy:
    """The checked `max_messages`, `max_age` in seconds, and `redact` of one memory."""

    max_messages: int | None = None
    max_age: float | None = None
    redactor: Redactor | None = None

    @classmethod
    def parse(cls, max_messages: object, max_age: object, redact: object) -> Policy:
        count = None if max_messages is None else as_count(max_messages, "max_messages", least=1)
        return cls(count, None if max_age is None else _as_seconds(max_age), Redactor.of(redact))

    def oldest(self) -> float:
        """A message from before this time has expired."""
        return -math.inf if self.max_age is None else time.time() - self.max_age

    def unexpired(self, records: Iterable[Record]) -> list[Record]:
        oldest = self.oldest()
        return [record for record in records if record.at >= oldest]

    def redacted(self, text: str) -> str:
        return self.redactor.text(text) if self.redactor else text

    def redacted_value(self, key: str, text: str) -> str:
        return self.redactor.value(key, text) if self.redactor else text


def _as_seconds(max_age: object) -> float:
    if isinstance(max_age, timedelta) and max_age > timedelta(0):
        return max_age.total_seconds()
    if isinstance(max_age, numbers.Real) and not isinstance(max_age, bool) and 0 < float(max_age) < math.inf:
        return float(max_age) * 86400
    raise InvalidInputError(
        "max_age must be a timedelta or a number of days, and above 0. Pass None to keep everything."
    )
