"""The stretches of time that an English query names or implies."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

Period = tuple[datetime, datetime]

_MONTHS = ("january", "february", "march", "april", "may", "june",
           "july", "august", "september", "october", "november", "december")  # fmt: skip
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_COUNTS = {word: n for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}  # noqa: SIM905
_COUNTS |= {"a": 1, "an": 1, "few": 3, "couple": 2}
_DAYS_IN = {"day": 1, "week": 7, "month": 30, "year": 365}
_MONTH = "(?P<month>" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS) + r"|sept)\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)\b"
_DAY_LONG = timedelta(days=1)


def _month(year: int, month: int) -> Period:
    return datetime(year, month, 1, tzinfo=UTC), datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC)


def _calendar(found: dict[str, str], today: datetime, years: Sequence[int]) -> Iterator[Period]:
    """A date with no year means that date in any year of the conversation."""
    name = found.get("month")
    for year in [int(found["year"])] if found.get("year") else years:
        with suppress(ValueError):
            if name is None:
                yield _month(year, 1)[0], _month(year, 12)[1]
                continue
            month = int(name) if name.isdigit() else [known[:3] for known in _MONTHS].index(name[:3]) + 1
            if found.get("day"):
                start = datetime(year, month, int(found["day"]), tzinfo=UTC)
                yield start, start + _DAY_LONG
            else:
                yield _month(year, month)


def _either_order(found: dict[str, str], today: datetime, years: Sequence[int]) -> Iterator[Period]:
    yield from _calendar(found, today, years)
    yield from _calendar({**found, "day": found["month"], "month": found["day"]}, today, years)


def _ago(found: dict[str, str], today: datetime, years: Sequence[int]) -> Iterator[Period]:
    count = int(found["count"]) if found["count"].isdigit() else _COUNTS[found["count"]]
    unit = timedelta(days=_DAYS_IN[found["unit"]])
    if found.get("span"):
        yield today - count * unit, today + _DAY_LONG
    else:
        middle = today - count * unit + _DAY_LONG / 2
        yield middle - unit / 2, middle + unit / 2


def _last(found: dict[str, str], today: datetime, years: Sequence[int]) -> Iterator[Period]:
    unit = found.get("unit") or "night"
    if unit == "night":
        yield today - _DAY_LONG, today
    elif unit == "weekend":
        start = today - timedelta(days=today.weekday() + 2)
        yield start, start + 2 * _DAY_LONG
    elif unit in _WEEKDAYS:
        start = today - timedelta(days=(today.weekday() - _WEEKDAYS.index(unit)) % 7 or 7)
        yield start, start + _DAY_LONG
    elif unit == "week":
        monday = today - timedelta(days=today.weekday())
        yield monday - 7 * _DAY_LONG, monday
    elif unit == "month":
        previous = today.replace(day=1) - _DAY_LONG
        yield _month(previous.year, previous.month)
    else:
        yield _month(today.year - 1, 1)[0], _month(today.year, 1)[0]


def _today(found: dict[str, str], today: datetime, years: Sequence[int]) -> Iterator[Period]:
    start = {"week": today - today.weekday() * _DAY_LONG, "month": today.replace(day=1)}.get(
        found.get("unit", ""), today
    )
    yield start, today + _DAY_LONG


_Reader = Callable[[dict[str, str], datetime, Sequence[int]], Iterator[Period]]
_COUNT = rf"(?P<count>\d{{1,3}}|{'|'.join(_COUNTS)})(?: of)? (?P<unit>day|week|month|year)s?"
# The most exact forms come first, and each uses up the words that it matches.
_FORMS: tuple[tuple[str, _Reader], ...] = (
    (rf"{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)\b", _calendar),
    (rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}", _calendar),
    (rf"(?P<day>\d\d?)/(?P<month>\d\d?)/{_YEAR}", _either_order),
    (rf"{_DAY} (?:of )?{_MONTH}(?:,? ?{_YEAR})?", _calendar),
    (rf"{_MONTH} {_DAY}(?:,? ?{_YEAR})?", _calendar),
    (rf"{_MONTH},? (?:of )?{_YEAR}", _calendar),
    (rf"(?:in|during|of|last|this|since|early|late|mid)[ -]{_MONTH}", _calendar),
    (rf"(?:in|during|of|since|summer|winter|spring|autumn|fall) {_YEAR}", _calendar),
    (rf"{_COUNT} ago\b", _ago),
    (rf"(?P<span>last|past) {_COUNT}\b", _ago),
    (rf"last (?P<unit>night|weekend|week|month|year|{'|'.join(_WEEKDAYS)})\b|yesterday\b", _last),
    (r"earlier today\b|this morning\b", _today),
)
_PATTERNS = [(re.compile(rf"\b(?:{form})"), reader) for form, reader in _FORMS]
# "Today" is about the conversation only in a question about the past.
_SO_FAR = [(re.compile(r"\b(?:today|this (?P<unit>week|month))\b"), _today)]
_LOOKS_BACK = re.compile(r"\b(?:did|have (?:i|we))\b")


def periods_in(query: str, now: datetime, years: Sequence[int]) -> tuple[list[Period], str]:
    """Return the periods, and the query's remaining words."""
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    rest = query.lower()
    periods: list[Period] = []
    for pattern, reader in _PATTERNS + (_SO_FAR if _LOOKS_BACK.search(rest) else []):
        if matches := list(pattern.finditer(rest)):
            periods += [period for found in matches[:4] for period in reader(found.groupdict(), today, years)]
            rest = pattern.sub(" ", rest)
    return periods, rest
