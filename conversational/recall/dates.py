"""The stretches of time that a query names. The words for them, in each language, come from dateparser."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from conversational.recall import languages
from conversational.recall.terms import fold, is_unspaced

Period = tuple[datetime, datetime]

_MONTHS = ("january", "february", "march", "april", "may", "june",
           "july", "august", "september", "october", "november", "december")  # fmt: skip
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS_IN = {"day": 1, "week": 7, "month": 30, "year": 365}
_AGO = re.compile(r"(\d+|\\1) (day|week|month|year) ago")
_DAY_LONG = timedelta(days=1)
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|\.)?", r"(?P<year>(?:19|20)\d\d)"
_OF = r",? (?:of |del? )?"


class Calendar(NamedTuple):
    """`years` are those of the conversation. A query that `looks_back` may mean it by "today" or "on Friday"."""

    today: datetime
    years: Sequence[int]
    looks_back: bool


_Reader = Callable[[dict[str, str], Calendar], Iterable[Period]]


def periods_in(query: str, spoken_in: Iterable[str], calendar: Calendar) -> tuple[list[Period], str]:
    """Return the periods, and the query's other words, folded."""
    # A capital in mid-sentence tells "this May" from "this may".
    rest, capitalised = fold(query), {fold(word) for word in re.findall(r"(?<=[a-z] )[A-Z][a-z]+", query)}
    periods: list[Period] = []
    forms = [*(_numeric_forms() if any(map(str.isdigit, rest)) else ())]
    for pattern, reader in forms + [form for language in spoken_in for form in _forms(language)]:
        for found in list(pattern.finditer(rest))[:4]:
            before, after = rest[: found.start()].split()[-1:], rest[found.end() :]
            fields = found.groupdict() | {"before": "".join(before), "capital": "yes" * (found[0] in capitalised)}
            if named := list(reader(fields, calendar)):
                if fields["before"] in languages.SINCE or after.startswith(languages.SINCE_AFTERWARDS):
                    start = max((start for start, _ in named if start <= calendar.today), default=named[0][0])
                    named = [(start, calendar.today + _DAY_LONG)]
                periods += named
                rest = rest[: found.start()] + " " * len(found[0]) + after
    return periods, rest


def _month(year: int, month: int) -> Period:
    return datetime(year, month, 1, tzinfo=UTC), datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC)


def _year(year: int) -> Period:
    return _month(year, 1)[0], _month(year, 12)[1]


def _on_the_calendar(found: dict[str, str], calendar: Calendar) -> Iterator[Period]:
    """A date with no year means that date in any year of the conversation."""
    for year in [int(found["year"])] if found.get("year") else calendar.years:
        with suppress(ValueError):
            if found.get("day"):
                start = datetime(year, int(found["month"]), int(found["day"]), tzinfo=UTC)
                yield start, start + _DAY_LONG
            else:
                yield _month(year, int(found["month"]))


def _in_either_order(found: dict[str, str], calendar: Calendar) -> Iterator[Period]:
    yield from _on_the_calendar(found, calendar)
    yield from _on_the_calendar({**found, "day": found["month"], "month": found["day"]}, calendar)


def _around(count: int, unit: str, today: datetime) -> Period:
    length = timedelta(days=_DAYS_IN[unit])
    middle = today - count * length + _DAY_LONG / 2
    return middle - length / 2, middle + length / 2


def _relative(meaning: str, calendar: Calendar) -> list[Period]:
    """`meaning` is in dateparser's English, such as "1 week ago" for "last week", or is a day of the week."""
    today = calendar.today
    if meaning in _WEEKDAYS:
        start = today - timedelta(days=(today.weekday() - _WEEKDAYS.index(meaning)) % 7 or 7)
        return [(start, start + _DAY_LONG)]
    if meaning == "last weekend":
        start = today - timedelta(days=today.weekday() + 2)
        return [(start, start + 2 * _DAY_LONG)]
    count, unit = int(meaning.split()[0]), meaning.split()[1]
    if not count and not calendar.looks_back:
        return []
    if unit == "week":
        monday = today - timedelta(days=today.weekday() + 7 * count)
        return [(monday, monday + 7 * _DAY_LONG)]
    if unit == "month":
        year, month = divmod(12 * today.year + today.month - 1 - count, 12)
        return [_month(year, month + 1)]
    return [_year(today.year - count) if unit == "year" else _around(count, unit, today)]


@functools.cache
def _numeric_forms() -> list[tuple[re.Pattern[str], _Reader]]:
    forms: list[tuple[str, _Reader]] = [
        (rf"\b{_YEAR}[-/](?P<month>\d\d)[-/](?P<day>\d\d)\b", _on_the_calendar),
        (rf"\b(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}\b", _on_the_calendar),
        (rf"\b(?P<day>\d\d?)/(?P<month>\d\d?)/{_YEAR}\b", _in_either_order),
        (rf"(?:{_YEAR}[年년] ?)?(?<!\d)(?P<month>\d\d?)[月월] ?(?:(?P<day>\d\d?)[日号일])?", _on_the_calendar),
    ]
    return [(re.compile(form), reader) for form, reader in forms]


@functools.cache
def _forms(language: str) -> list[tuple[re.Pattern[str], _Reader]]:
    """The most exact come first, since each uses up the words that it matches."""
    from dateparser.languages.loader import default_loader

    info = default_loader.get_locale(language).info
    months = {fold(name): n for n, key in enumerate(_MONTHS, 1) for name in info[key] if _is_a_name(name, 3)}
    weekdays = {fold(name): key for key in _WEEKDAYS for name in info[key] if _is_a_name(name, 5)}
    units = {fold(name): unit for unit in _DAYS_IN for name in info[unit] if _is_a_name(name, 3)}
    phrases = {fold(name): key for key, names in info["relative-type"].items() if _AGO.fullmatch(key) for name in names}
    phrases |= languages.MORE_PHRASES
    simplified = [pair for rule in info.get("simplifications", ()) for pair in rule.items()]
    numbers = {fold(word): str(value) for word, value in simplified if word.isalpha() and str(value).isdigit()}
    numbers |= languages.MORE_NUMBERS
    month, number = f"(?P<month>{_any_of(months)})", rf"(?P<count>\d{{1,3}}|{_any_of(numbers)})"

    def by_name(found: dict[str, str], calendar: Calendar) -> Iterable[Period]:
        is_dated = found.get("day") or found.get("year") or is_unspaced(found["month"])
        if is_dated or found["capital"] or found["before"] in languages.DURING | languages.SINCE | languages.PAST:
            return _on_the_calendar({**found, "month": str(months[found["month"]])}, calendar)
        return []

    def year(found: dict[str, str], calendar: Calendar) -> Iterable[Period]:
        return [_year(int(found["year"]))] if found["before"] in languages.YEAR_WORDS else []

    def ago(unit: str, found: dict[str, str], calendar: Calendar) -> Iterable[Period]:
        return [_around(int(numbers.get(found["count"], found["count"])), unit, calendar.today)]

    def the_past(found: dict[str, str], calendar: Calendar) -> Iterable[Period]:
        days = int(numbers.get(found["count"], found["count"])) * _DAYS_IN[units[found["unit"]]]
        return [(calendar.today - days * _DAY_LONG, calendar.today + _DAY_LONG)]

    def weekday(found: dict[str, str], calendar: Calendar) -> Iterable[Period]:
        is_meant = calendar.looks_back or found["before"] in languages.PAST
        return _relative(weekdays[found["name"]], calendar) if is_meant else []

    forms: list[tuple[str, _Reader]] = [
        (rf"{_DAY}{_OF}{month}(?:\.?{_OF}{_YEAR})?", by_name),
        (rf"{month}\.? {_DAY}(?:,? ?{_YEAR})?", by_name),
        (rf"{month}(?:\.?{_OF}{_YEAR})?", by_name),
        (_YEAR, year),
        (rf"(?:{_any_of(languages.PAST)}) {number} (?P<unit>{_any_of(units)})", the_past),
    ]
    for key, patterns in info.get("relative-type-regex", {}).items():
        if found := _AGO.fullmatch(key):
            sides = [re.split(r"\(\\d[^)]*\)", fold(pattern), maxsplit=1) for pattern in patterns]
            first, last = (sorted({parts[n] for parts in sides if len(parts) == 2}, key=len) for n in (0, 1))
            form = f"(?:{'|'.join(reversed(first))}){number}(?:{'|'.join(reversed(last))})"
            forms.append((form, functools.partial(ago, found[2])))
    forms.append((f"(?P<name>{_any_of(phrases)})", lambda found, calendar: _relative(phrases[found["name"]], calendar)))
    forms.append((f"(?P<name>{_any_of(weekdays)})", weekday))
    edge = "" if is_unspaced(info["march"][0]) else r"\b"
    return [(re.compile(f"{edge}(?:{form}){edge}"), reader) for form, reader in forms]


def _is_a_name(name: str, least: int) -> bool:
    """Short abbreviations are other words too."""
    return name[0].isalpha() and len(name.encode()) >= least and len(name) > 1


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
